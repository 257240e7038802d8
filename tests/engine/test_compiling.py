"""Kernels are compiled once, when they are needed, and never by a process that trains or serves."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

FINGERPRINT = """if True:
    import logging, numpy
    logging.basicConfig(level=logging.DEBUG)
    from hogwild.engine.calls import fingerprints
    print(fingerprints.of_memory((values := numpy.arange(99)).ctypes.data, values.nbytes))
"""


def start(cache, code=FINGERPRINT, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), **variables}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=-1, stderr=-1, text=True)


def finish(*processes):
    """What they all printed, and how many said that they were compiling."""
    outputs = [each.communicate(timeout=200) for each in processes]
    assert [each.returncode for each in processes] == [0] * len(processes), outputs
    (printed,) = {out for out, _ in outputs}
    return printed, sum(err.count("compiling hogwild's") for _, err in outputs)


@pytest.mark.long
def test_one_process_compiles_for_all_and_a_damaged_file_is_made_again(tmp_path):
    expected, count = finish(*(start(tmp_path) for _ in range(3)))
    assert count == 1
    assert finish(start(tmp_path)) == (expected, 0)
    (file,) = tmp_path.rglob("*.kernels")
    file.write_bytes(file.read_bytes()[:-9])
    assert finish(start(tmp_path, NUMBA_DISABLE_JIT="1")) == (expected, 1)
    assert finish(start(file / "no folder")) == (expected, 1)


SLOW_MACHINE = """if True:
    import time
    from hogwild.engine.calls import cache
    compile_unit, cache._SILENT_SECONDS = cache._compile, 2
    cache._compile = lambda *args: [time.sleep(5), compile_unit(*args)][1]
"""


@pytest.mark.long
def test_others_wait_however_long_it_takes(tmp_path):
    assert finish(*(start(tmp_path, SLOW_MACHINE + FINGERPRINT) for _ in range(3)))[1] == 1


@pytest.mark.long
def test_a_first_start_compiles_only_what_it_uses_and_imports_no_numba(tmp_path, shm):
    code = """if True:
        import sys, hogwild, torch
        model = torch.nn.Linear(2, 1)
        with hogwild.Server() as server, hogwild.Adagrad(model, address=server.address) as optimizer:
            model(torch.ones(2)).backward()
            optimizer.step()
        print(optimizer.version, "numba" in sys.modules)
    """
    assert finish(start(tmp_path, code)) == ("1 False\n", 1)
    units = {file.name.split(".")[0] for file in tmp_path.rglob("*.kernels")}
    assert units == {"push-adagrad-paced", "push_copy", "bases", "reading", "fingerprints"}
