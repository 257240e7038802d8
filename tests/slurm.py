"""A SLURM cluster of this machine's own, from Debian's packages, with nothing outside one temporary folder."""

import contextlib
import os
import secrets
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from support import free_port, wait_until

NODES = ["127.0.0.1", "127.0.0.2"]  # a name must lead to its node, as on a real cluster

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def ask(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options).stdout


@contextlib.contextmanager
def two_nodes():
    """Gives the path for SLURM_CONF."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as daemons:
        folder, host = Path(name), socket.gethostname()
        nodes = "\n".join(f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2" for node in NODES)
        settings = folder / "slurm.conf"
        settings.write_text(SETTINGS.format(host=host, port=free_port(), folder=folder, nodes=nodes))
        environment = os.environ | {"SLURM_CONF": str(settings)}

        def start(*command):
            daemon = subprocess.Popen(command, env=environment)
            daemons.callback(daemon.wait, 60)
            daemons.callback(daemon.terminate)

        (folder / "key").write_bytes(secrets.token_bytes(64))
        (folder / "key").chmod(0o600)
        folder.chmod(0o755)
        files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%D %T", env=environment).strip() == "2 idle")
        yield settings


def see_through(job):
    """Until it has ended. A requeued job would otherwise wait two minutes."""

    def is_over():
        state = ask("squeue", "--noheader", "--format=%r", "--job", job).strip()
        if state == "BeginTime":
            time.sleep(3)  # a node refuses a job that starts in the second in which it was ended
            ask("scontrol", "update", f"JobId={job}", "StartTime=now")
        return not state

    wait_until(is_over, 200)
