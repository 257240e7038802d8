"""Bare TCP connections, and relays that meddle with them."""

import contextlib
import random
import socket
import threading
import time


def dial(address):
    host, port = address.removeprefix("tcp://").split(":")
    link = socket.create_connection((host, int(port)), timeout=30)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def read_until(link, wanted):
    """Or until it is closed."""
    seen = b""
    with contextlib.suppress(ConnectionError):
        while wanted not in seen and (data := link.recv(1 << 16)):
            seen += data
    return seen


@contextlib.contextmanager
def listening(converse):
    """Runs `converse(link)` in a thread for each connection."""

    def guarded(link):
        with link, contextlib.suppress(OSError):
            link.settimeout(30)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            converse(link)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=guarded, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def shredder(address):
    """A relay that passes on the first bytes of each read a few at a time, and the rest in uneven lumps."""

    def pump(source, sink):
        chance = random.Random(0)
        with contextlib.suppress(OSError):
            while data := source.recv(chance.choice([70, 5000, 300_000])):
                for _ in range(12):
                    size = chance.choice([1, 1, 2, 7, 40])
                    sink.sendall(data[:size])
                    data = data[size:]
                    time.sleep(0.0002)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def converse(link):
        with dial(address) as onward:
            threading.Thread(target=pump, args=(onward, link), daemon=True).start()
            pump(link, onward)

    return listening(converse)
