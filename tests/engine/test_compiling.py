"""Kernels are compiled once, when they are needed, and never by a process that trains or serves."""

import os
import select
import signal
import subprocess
import sys

import pytest

from hogwild.engine.calls import everything
from hogwild.engine.calls.cache import Unit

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


MACHINE_CODE = """if True:
    import hashlib, importlib, msgspec, llvmlite.binding as llvm
    from hogwild.engine import compiler
    from hogwild.engine.compiler import build, shortcuts
    if {takes_shortcuts}:
        shortcuts.take()
    compiler.RULE = {rule!r}
    code = build.object_code(vars(importlib.import_module("hogwild.engine.kernels.{module}")))
    for part in msgspec.msgpack.decode(code):
        file = llvm.ObjectFileRef.from_data(part)
        print([hashlib.sha256(each.data()).hexdigest() for each in file.sections() if each.is_text() and each.size()])
"""


@pytest.mark.parametrize("unit", [Unit("push"), Unit("push", "adam"), *everything.BESIDE_PUSH], ids=str)
def test_the_shortcuts_through_numba_change_no_instruction(tmp_path, unit):
    scripts = (MACHINE_CODE.format(takes_shortcuts=each, **unit._asdict()) for each in (False, True))
    printed, _ = finish(*(start(tmp_path, script) for script in scripts))
    assert "[]" not in printed


def test_a_function_that_is_compiled_apart_cannot_be_called_with_other_types(tmp_path):
    code = """if True:
        from hogwild.engine.calls.splits import Split
        from hogwild.engine.compiler.build import object_code
        from hogwild.engine.compiler.decorators import apart, kernel, noinline
        from hogwild.engine.compiler.lanes import run_lanes
        work = apart(noinline(lambda number, lane, lanes: number), int)
        @kernel
        def caller(split: Split) -> int:
            return run_lanes(split, work, (0.5,))
        object_code(globals())
    """
    assert "is compiled as (int64, int64, int64) -> int64" in start(tmp_path, code).communicate(timeout=200)[1]


@pytest.mark.parametrize(
    ("job", "code", "said"), [("1 / 0", 1, "ZeroDivisionError"), ("signal.raise_signal(9)", -signal.SIGKILL, "")]
)
def test_the_compiler_ends_as_its_fork_did(tmp_path, job, code, said):
    script = f"""if True:
        import signal
        from hogwild.engine.compiler import forks
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # as it would inherit from a script that does so
        forks.side_by_side([int, lambda: {job}])
    """
    process = start(tmp_path, script)
    assert said in process.communicate(timeout=60)[1]
    assert process.returncode == code


def test_a_fork_does_not_outlive_the_compiler(tmp_path):
    script = """if True:
        import signal
        from hogwild.engine.compiler import forks
        forks.side_by_side([signal.pause, lambda: (print(flush=True), signal.alarm(100), signal.pause())])
    """
    process = start(tmp_path, script)
    try:
        assert select.select([process.stdout], [], [], 60)[0]
    finally:
        process.kill()
    assert process.communicate(timeout=30) == ("\n", "")  # the pipes stay open for as long as the fork lives
