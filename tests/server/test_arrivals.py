"""The places that workers have come to in their barriers."""

import contextlib

from support import wait_until

from hogwild.protocol import limits
from hogwild.protocol.messages import Arrive
from hogwild.worker.client.connection import Connection, ask


def arrive(server, rank=0, place=(), job="job", barrier="all"):
    return ask(server.address, Arrive(job=job, barrier=barrier, rank=rank, place=place), 30).places


def test_places_only_rise_and_outlive_the_server(serve):
    server = serve()
    assert arrive(server) == {}
    arrive(server, 1, (2, 0))
    assert arrive(server, 1, (1, 9)) == {1: (2, 0)}
    server.kill()
    assert arrive(server.start(), 0, (1,)) == {0: (1,), 1: (2, 0)}
    assert arrive(server, job="another") == arrive(server, barrier="another") == {}


def test_the_oldest_jobs_are_forgotten(server):
    for number in range(limits.BARRIER_JOBS + 1):
        arrive(server, 0, (1,), job=f"job {number}")
    assert (arrive(server, job="job 0"), arrive(server, job="job 1")) == ({}, {0: (1,)})


def test_a_job_with_no_id_lasts_while_one_of_its_workers_is_connected(server):
    with contextlib.closing(Connection(server.address, 30)) as first:
        first.call(Arrive(barrier="all", place=(1,)))
        assert arrive(server, 1, (1,), job="") == {0: (1,), 1: (1,)}
    wait_until(lambda: arrive(server, job="") == {}, 30)
