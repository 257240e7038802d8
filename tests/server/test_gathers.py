"""The values that a job's workers offer one another."""

import contextlib
import os

from support import wait_until

from hogwild.protocol.messages import GetValue, SetValue
from hogwild.worker.client.connection import Connection, ask


def get(server, job="job", rank=1, room=3 << 20):
    with contextlib.closing(Connection(server.address, 30)) as connection:
        reply = connection.call(GetValue(job=job, rank=rank, room=room), into=[memoryview(into := bytearray(room))])
    return reply.length, bytes(into[: reply.size])


def test_a_value_comes_whole_if_it_fits_and_outlives_the_server(serve):
    server, value = serve(), os.urandom(2 << 20)
    with contextlib.closing(Connection(server.address, 30)) as connection:
        connection.call(SetValue(job="../job", rank=1, size=len(value)), lambda: [value])
    server.kill()
    server.start()
    assert get(server, "../job") == (len(value), value) and get(server, "../job", room=8) == (len(value), b"")
    assert get(server) == get(server, "../job", rank=0) == (0, b"")


def test_a_job_that_has_ended_loses_its_values_to_the_next(server):
    with contextlib.closing(Connection(server.address, 30)) as connection:
        connection.call(SetValue(job="job", rank=1, size=8), lambda: [b"12345678"])
        ask(server.address, SetValue(job="next"), 30)
        assert get(server) == (8, b"12345678")
    wait_until(lambda: ask(server.address, SetValue(job="next"), 30) and get(server) == (0, b""), 30)


def test_a_value_is_added_to_safely_twice_but_never_past_its_end(server):
    with contextlib.closing(Connection(server.address, 30)) as connection:

        def write(at, value):
            return connection.call(SetValue(job="job", rank=1, at=at, size=8), lambda: [value]).length

        assert [write(8, b"too late"), write(0, b"12345678"), write(8, b"abcdefgh"), write(8, b"abcdefgh")] == [
            0, 8, 16, 16,
        ]  # fmt: skip
        assert (write(24, b"too late"), get(server)) == (0, (16, b"12345678abcdefgh"))
