"""Status, Prometheus and TensorBoard."""

import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import urllib.request

import pytest
import support
import torch
from commands import cli, refusal_to_serve
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from support import HOGWILD, Flat, free_port, push, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import hogwild

AWKWARD = '[red]"a"\n\x1b[2J'


def test_status_shows_models_and_workers_and_names_stay_text(serve):
    server = serve()
    with hogwild.SGD(Flat(3), address=server.address, name=AWKWARD, transport="direct") as optimizer:
        push(optimizer)
        optimizer.report(**{AWKWARD: 0.5})
        optimizer.checkpoint()
        model = json.loads(cli("status", "--address", server.address, "--json").stdout)["models"][AWKWARD]
        text = support.cli("status", env=os.environ | {"HOGWILD_ADDRESS": server.address}).stdout
    assert (model["version"], model["rejected"], [worker["transport"] for worker in model["workers"]]) == (
        1,
        0,
        ["direct"],
    )
    assert '[red]"a"\\n\\x1b[2J 0.5' in text
    assert all(word in text for word in ("version 1", f":{os.getpid()}", "direct", "checkpoint "))


@pytest.mark.long
def test_watch_stays_live_through_a_restart_and_leaves_on_ctrl_c(serve):
    server, (screen, terminal), seen = serve(), pty.openpty(), bytearray()

    def shows(text):
        if select.select([screen], [], [], 0.1)[0]:
            seen.extend(os.read(screen, 65536))
        return text in seen

    command, environment = [*HOGWILD, "status", "--watch", "--address", server.address], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as watch:
        try:
            wait_until(lambda: shows(b"no models yet"))
            server.kill()
            wait_until(lambda: shows(b"no answer"))
            with hogwild.SGD(Flat(3), address=server.start().address) as optimizer:
                push(optimizer)
                wait_until(lambda: shows(b"version 1"))
        finally:
            watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 130
    os.close(screen)
    os.close(terminal)


def test_prometheus_metrics_and_health(serve):
    port = free_port()
    server = serve("--metrics", port)

    def get(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.read().decode()

    with hogwild.SGD(Flat(3), address=server.address, name=AWKWARD, staleness="auto") as optimizer:
        push(optimizer)
        with pytest.raises(hogwild.RejectedError):
            push(optimizer, float("nan"))
        optimizer.report(loss=0.5)
        samples = [sample for family in text_string_to_metric_families(get("/metrics")) for sample in family.samples]
    values = {sample.name: sample.value for sample in samples if sample.labels.get("model") == AWKWARD}
    for name in ("pushes_total", "rejected_total", "workers", "staleness_count", "workers_pushing", "lr_factor"):
        assert values[f"hogwild_{name}"] == 1
    assert (values["hogwild_reported"], get("/health")) == (0.5, "ok\n")
    assert "in use" in refusal_to_serve("--bind", "127.0.0.1:0", "--metrics", port)


def test_prometheus_has_each_tables_rows_memory_and_evictions(serve):
    server, table = serve("--metrics", port := free_port()), hogwild.KeyedEmbedding(4, max_rows=2)
    with hogwild.SGD(nn.ModuleDict({'a"b': table}), address=server.address):
        table(torch.tensor([1, 2]))
        table(torch.tensor([3]))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/metrics", timeout=30
        ) as page:
            families = text_string_to_metric_families(page.read().decode())
    found = {
        each.name: each.value
        for family in families
        for each in family.samples
        if each.labels.get("table") == 'a"b.weight'
    }
    assert found == {
        "hogwild_table_rows": 2,
        "hogwild_table_bytes": 4096 + 2 * 29,
        "hogwild_table_evictions_total": 1,
        "hogwild_table_turned_away_total": 0,
        "hogwild_table_unknown": 1,
    }


def scraped(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as page:
        return [each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples]


@pytest.mark.long
def test_a_bad_worker_shows_in_status_prometheus_and_tensorboard(serve):
    server = serve("--metrics", port := free_port())
    at = {"address": server.address, "name": "default"}
    with hogwild.SGD(Flat(3), **at) as good, hogwild.SGD(Flat(3), **at) as bad:
        for optimizer, loss in ((good, 1), (bad, 70), (good, 2), (bad, 80)):
            optimizer.report(**{AWKWARD: loss})

        def have_rates():
            push(good), push(bad)
            return all(worker["rate"] for worker in server.model()["workers"])

        wait_until(have_rates)
        workers, samples = server.model()["workers"], scraped(port)
        text = cli("status", "--address", server.address).stdout
    assert [worker["metrics"][AWKWARD] for worker in workers] == [
        {"last": 2, "mean": 1.5, "count": 2},
        {"last": 80, "mean": 75, "count": 2},
    ]
    assert re.search(r"^0 .* 2 \(1.5\)\n1 .* 80 \(75\)$", text, re.MULTILINE) and "\x1b" not in text
    reported = [each for each in samples if each.name == "hogwild_worker_reported"]
    assert {(each.labels["worker"], each.labels["name"], each.value) for each in reported} == {
        ("0", AWKWARD, 1.5),
        ("1", AWKWARD, 75),
    }
    server.stop()
    events = EventAccumulator(str(server.directory / "tensorboard")).Reload()
    for worker, losses in zip(workers, ([1, 2], [70, 80]), strict=True):
        section = f"worker {worker['number']} {worker['label']}"
        assert [event.value for event in events.Scalars(f"{section}/{AWKWARD}")] == losses
        assert events.Scalars(f"{section}/server/pushes_per_second")[0].value > 0


def test_progress_gradient_norms_and_levelling_are_shown(at):
    from hogwild._cli.view import render
    from hogwild.server.monitoring import prometheus
    from hogwild.worker.client.queries import status

    with hogwild.SGD(Flat(3), **at):
        whole = status(at["address"])
    model = whole["models"][at["name"]]
    model["progress"] = {"epoch": 2, "batches": 1000, "done": 250, "rate": 2.5, "seconds_left": 300.0}
    model["staleness"]["level"], model["workers"][0]["gradient_norm"] = True, 12.5
    Console(file=(text := io.StringIO()), width=200).print(render(whole))
    for words in ("━━━━━━━", "epoch 3, 250 of 1,000 batches, 2.5 a second, 5 min left", "kept level", "12.5"):
        assert words in text.getvalue()
    http = prometheus.serve("127.0.0.1:0", False, lambda: {"server": whole["servers"][0], "models": {"m": model}})
    try:
        found = {each.name.removeprefix("hogwild_"): each.value for each in scraped(http.server_address[1])}
    finally:
        http.shutdown()
        http.server_close()
    expected = {"epoch": 2, "epoch_batches_done": 250, "epoch_seconds_left": 300, "worker_gradient_norm": 12.5}
    assert found.items() >= (expected | {"workers_level": 1}).items()


def test_metrics_stay_on_loopback_unless_told_otherwise():
    from hogwild.server.monitoring import prometheus as monitoring

    with pytest.raises(hogwild.HogwildError, match="--insecure"):
        monitoring.serve("0.0.0.0:0", False, dict)


def test_reports_become_tensorboard_events(serve):
    server = serve()
    with hogwild.SGD(Flat(3), address=server.address) as optimizer:
        for step in range(1, 6):
            push(optimizer)
            optimizer.report(loss=1 / 2**step)
    server.stop()
    events = EventAccumulator(str(server.directory / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(n, 1 / 2**n) for n in range(1, 6)]


def test_tensorboard_hides_the_steps_that_a_rollback_repeats(serve):
    server = serve()
    for loss in (1, 2):
        with hogwild.SGD(Flat(3), address=server.address) as optimizer:
            while optimizer.version < 6 - loss:
                push(optimizer)
                optimizer.report(loss=loss)
                if optimizer.version == 2:
                    optimizer.checkpoint("early")
        server.stop()
        assert cli("rollback", server.directory, "early").returncode == 0
        server.start()
    events = EventAccumulator(str(server.directory / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 1), (2, 1), (3, 2), (4, 2)]


def test_the_mean_of_huge_metrics_is_a_number_over_ipv6_too(serve):
    server = serve("--metrics", f"[::1]:{(port := free_port())}")
    with hogwild.SGD(Flat(3), address=server.address) as optimizer:
        optimizer.report_progress(metrics={"x": [sys.float_info.max] * 3})
    assert server.model()["metrics"]["x"]["mean"] == sys.float_info.max
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://[::1]:{port}/metrics") as page:
        assert b"1.797" in page.read()


def test_events_keep_their_names_and_load_neither_torch_nor_tensorboard(serve, tmp_path):
    list_modules_at_exit = f"""if True:
        import atexit, pathlib, runpy, sys
        atexit.register(lambda: pathlib.Path({str(tmp_path / "modules")!r}).write_text(" ".join(sys.modules)))
        del sys.argv[1 : sys.argv.index("serve")]
        runpy.run_module("hogwild", run_name="__main__")
    """
    server, names = serve(prefix=[sys.executable, "-c", list_modules_at_exit]), [AWKWARD, "/top-1 accuracy (%)", "λ"]
    with hogwild.SGD(Flat(3), address=server.address) as optimizer:
        optimizer.report(**dict.fromkeys(names, 1))
    assert server.stop() == 0
    assert sorted(EventAccumulator(str(server.directory / "tensorboard")).Reload().Tags()["scalars"]) == sorted(names)
    packages = {name.partition(".")[0] for name in (tmp_path / "modules").read_text().split()}
    assert packages & {"torch", "tensorboard", "tensorboardX"} == {"tensorboardX"}


def test_until_stopped_outlasts_the_workers(serve):
    server = serve("--until-stopped")
    with hogwild.SGD(Flat(3), address=server.address) as optimizer:
        optimizer.stop()
        push(optimizer)
    assert server.process.wait(60) == 0
    with hogwild.SGD(Flat(3), address=server.start().address) as optimizer:
        assert (optimizer.version, optimizer.stopped) == (1, False)
