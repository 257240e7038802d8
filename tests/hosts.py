"""Network namespaces joined by a bridge: several hosts on one machine. Needs root and iproute2."""

import contextlib
import ctypes
import os
import subprocess


def _run(*words):
    subprocess.run(" ".join(map(str, words)).split(), check=True, timeout=30)


class Host:
    def __init__(self, switch, number):
        self._switch, self._port = switch, f"port{number}"
        self.name, self.ip = f"{switch}-{number}", f"10.77.0.{number + 1}"
        self.prefix = ["ip", "netns", "exec", self.name]

    def enter(self):
        """Moves this process there."""
        with open(f"/run/netns/{self.name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def set_link(self, up):
        _run("ip -n", self._switch, "link set", self._port, "up" if up else "down")

    def limit(self, megabits):
        """In each direction."""
        for namespace, device in ((self.name, "eth0"), (self._switch, self._port)):
            _run(
                "tc -n", namespace, "qdisc replace dev", device, f"root tbf rate {megabits}mbit burst 64kb latency 50ms"
            )

    def bytes_moved(self):
        files = [f"/sys/class/net/eth0/statistics/{direction}_bytes" for direction in ("rx", "tx")]
        return sum(map(int, subprocess.check_output([*self.prefix, "cat", *files], timeout=30).split()))


@contextlib.contextmanager
def network(count):
    """The bridge has a namespace of its own, so none of this touches the machine's real network."""
    switch = f"hogwild{os.getpid()}"
    hosts = [Host(switch, number) for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *(host.name for host in hosts)):
            _run("ip netns add", name)
            cleanup.callback(_run, "ip netns delete", name)
        _run("ip -n", switch, "link add name br0 up type bridge")
        for host in hosts:
            _run("ip -n", switch, "link add", host._port, "type veth peer name eth0 netns", host.name)
            _run("ip -n", switch, "link set", host._port, "master br0 up")
            _run("ip -n", host.name, "address add", f"{host.ip}/24 dev eth0")
            _run("ip -n", host.name, "link set eth0 up")
            _run("ip -n", host.name, "link set lo up")
        yield hosts
