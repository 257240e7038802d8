"""Across network namespaces. `make test-network` runs these, as root."""

import os
import subprocess
import sys

import pytest
import torch
from hosts import network
from support import HOGWILD, ROOT, cli

pytestmark = pytest.mark.network


@pytest.mark.parametrize("shards", ["", "nodes"])
def test_torchrun_on_two_hosts_with_the_secret_on(shm, tmp_path, monkeypatch, shards):
    monkeypatch.setenv("HOGWILD_SHARDS", shards)
    environment = os.environ | {"HOGWILD_SECRET": cli("keygen").stdout.strip(), "HOGWILD_DIR": str(tmp_path / "run")}
    with network(2) as hosts:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={hosts[0].ip}"]
        # The second host must not see the first's shared memory.
        hide = [[], ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(shm)]]
        nodes = [
            subprocess.Popen(
                [
                    *host.prefix,
                    *hide[rank],
                    *torchrun,
                    f"--node-rank={rank}",
                    f"--local-addr={host.ip}",
                    ROOT / "tests/torchrun_script.py",
                ],
                env=environment,
            )
            for rank, host in enumerate(hosts)
        ]
        try:
            assert [node.wait(200) for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.terminate()
    assert (tmp_path / "run/shard-1").exists() == bool(shards)
    assert cli("export", tmp_path / "run", tmp_path / "model.pt").returncode == 0
    assert [weight.item() for weight in torch.load(tmp_path / "model.pt").values()] == [-10, -20]


def test_a_server_is_closed_to_another_host_unless_it_is_opened(serve):
    with network(2) as (here, there):

        def on(host, *arguments):
            return subprocess.run([*host.prefix, *HOGWILD, *arguments], capture_output=True, text=True, timeout=120)

        assert "--insecure" in on(here, "serve", "--bind", f"{here.ip}:5555").stderr
        serve(bind="127.0.0.1:5555", prefix=here.prefix)
        assert "no answer" in on(there, "status", "--address", f"{here.ip}:5555", "--timeout", "1").stderr
        serve("--insecure", bind="*:5556", prefix=here.prefix)
        assert "no models yet" in on(there, "status", "--address", f"{here.ip}:5556").stdout
