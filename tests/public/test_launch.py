"""`hogwild.launch`."""

import linecache
import os
import signal
import threading
import warnings

import pytest
import torch
from commands import exported
from support import Flat, push

import hogwild

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shm")]


@pytest.mark.long
def test_a_closure_trains_through_a_kill_and_its_results_come_by_rank(tmp_path):
    model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])

    def work(steps):
        optimizer = hogwild.SGD(model, lr=1, staleness="plain")
        for _ in range(steps):
            model[hogwild.rank()].grad = torch.ones(1)
            optimizer.step()
            if hogwild.rank() == 1 and os.environ["HOGWILD_RESTARTS"] == "0":
                os.kill(os.getpid(), signal.SIGKILL)
        return model[hogwild.rank()].item()

    assert hogwild.launch(work, 3, dir=tmp_path / "run") == [-3, -4]
    assert [w.item() for w in exported(tmp_path / "run").values()] == [-3, -4]
    assert model[0].item() == 0


def test_an_exception_is_raised_here_and_ends_the_other_workers(capfd):
    def work():
        if hogwild.rank() == 1:
            raise KeyError("the cause")
        threading.Event().wait(600)

    with pytest.raises(KeyError, match="the cause") as caught:
        hogwild.launch(work)
    assert "In worker 1" in caught.value.__notes__[0]
    assert "Traceback" not in capfd.readouterr().err  # the exception has it


def test_a_worker_that_exits_early_is_an_error():
    with pytest.raises(hogwild.HogwildError, match="before its function had returned"):
        hogwild.launch(lambda: os._exit(0), workers=1)


@pytest.mark.long
def test_workers_have_the_callers_default_dtype_and_training_that_nothing_keeps_is_warned_of():
    def work():
        push(hogwild.SGD(Flat(1)))
        assert torch.zeros(1).dtype == torch.float64

    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(hogwild.HogwildWarning, match="nothing was kept"):
            assert hogwild.launch(work, workers=1) == [None]
    finally:
        torch.set_default_dtype(torch.float32)


def test_bad_arguments_are_errors_at_once(at):
    with pytest.raises(ValueError, match="takes a function"):
        hogwild.launch(3)
    with pytest.raises(ValueError, match="at least 1"):
        hogwild.launch(print, workers=0)
    with hogwild.SGD(Flat(1), **at) as optimizer, pytest.raises(hogwild.HogwildError, match="inside the function"):
        hogwild.launch(lambda: optimizer.step())


def test_workers_have_the_source_of_a_function_that_has_no_file(shm):
    source, name = "def work():\n    import inspect\n    return inspect.getsource(work)\n", "<cell 1>"
    linecache.cache[name] = 0, None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), cell := {"__name__": "__main__"})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hogwild.HogwildWarning)  # that nothing was trained
        assert hogwild.launch(cell["work"], workers=1) == [source]
