"""Work that grows with a model's size must not hold up the server's other clients."""

import numpy as np
import pytest
import torch
from support import Flat, RawClient, push, shared_copy

import hogwild
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import codec
from hogwild.protocol.limits import PART_BYTES
from hogwild.protocol.messages import Ping, Wait
from hogwild.protocol.model import ModelSpec, TensorSpec
from hogwild.protocol.payload import with_padding
from hogwild.server import arrays
from hogwild.server import push as push_handler
from hogwild.worker.client.queries import status

ELEMENTS = 3_000_000


def with_momentum(optimizer):
    optimizer.param_groups[0]["momentum"] = 0.5
    push(optimizer)


def load(optimizer):
    optimizer.param_groups[0]["params"][0].detach().fill_(3)
    optimizer.pull()


def edit(optimizer):
    push(optimizer)
    optimizer.param_groups[0]["params"][0].detach().fill_(3)
    push(optimizer)


WORK = {
    "push": (WorkerSlot, "push", "wire", push),
    "pull": (push_handler, "pull", "shm", lambda optimizer: optimizer.pull()),
    "initial store": (arrays, "store", "wire", load),
    "edit": (arrays, "edit", "wire", edit),
    "publish": (arrays, "store", "wire", lambda optimizer: optimizer.publish()),
    "new state for a push": (SharedModel, "grow", "shm", with_momentum),
    "new state for a direct push": (SharedModel, "grow", "direct", with_momentum),
}


@pytest.mark.parametrize("work", WORK)
def test_status_is_answered_during(gated, work):
    owner, name, transport, action = WORK[work]
    gate, server = gated(owner, name)
    with hogwild.SGD(Flat(ELEMENTS).parameters(), address=server.address, transport=transport) as optimizer:
        with gate.stuck_in(lambda: action(optimizer)):
            assert len(status(server.address, 10)["models"]["default"]["workers"]) == 1


def test_status_is_answered_while_a_large_buffer_is_made(gated):
    gate, server = gated(Allocator, "allocate")
    with RawClient(server.address) as client:
        client.register(1)
        client.join().push([1.0])  # now it has its journal
        with gate.stuck_in(lambda: client.ask("attach", transport="shm", bytes=4 * ELEMENTS, seq=2, **client.member)):
            assert status(server.address, 10)["models"]["raw"]["version"] == 1


def test_a_push_waits_for_an_initial_store_and_is_applied_on_top_of_it(gated):
    gate, server = gated(arrays, "store")
    model, at = Flat(5), {"address": server.address, "name": "raw"}
    with hogwild.SGD(model, **at), RawClient(server.address) as other:
        other.join()
        with gate.stuck_in(lambda: model.load_state_dict({"w": torch.full((5,), 10.0)})):
            other.send_push(np.ones(5))
            other.socket.send(codec.encode(Ping(id=other.id)))
            assert codec.decode_reply(other.socket.recv()) == Wait(v=2, id=other.id)
        assert other.receive()["version"] == 1
    assert shared_copy(model, at).w.tolist() == [9] * 5


def test_a_pull_under_way_does_not_make_an_initial_store_too_late(gated):
    gate, server = gated(push_handler, "pull")
    model, at = Flat(ELEMENTS), {"address": server.address, "name": "m"}
    with hogwild.SGD(model, transport="wire", **at), hogwild.SGD(Flat(ELEMENTS), transport="shm", **at) as other:
        with gate.stuck_in(other.pull):
            model.load_state_dict({"w": torch.ones(ELEMENTS)})
        assert other.param_groups[0]["params"][0].eq(1).all()


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_large_reply_is_gathered_a_part_at_a_time(tmp_path, bfloat16):
    spec = ModelSpec("SGD", (TensorSpec("whole", (1_000_003,)), TensorSpec("rows", (400_000, 3))))
    allocator, values = Allocator(tmp_path), np.arange(2_200_004, dtype=np.float32) % 251
    model = SharedModel.create(allocator, tmp_path / "model", "m", spec, 0)
    arrays.append(allocator, model, spec, 0, values.view(np.uint8))
    ids = np.arange(1, 400_000, 2)
    table = np.array([0, -2, -1, 1_000_003, 1, -2, len(ids), 3 * len(ids)]).tobytes()
    pieces = list(arrays.reply_pieces(model, model.shard_spec.layout(table, bfloat16), ids.view(np.uint8)))
    assert max(map(len, pieces)) < 1.01 * PART_BYTES
    sent = torch.frombuffer(
        bytearray(b"".join(with_padding(pieces))), dtype=torch.bfloat16 if bfloat16 else torch.float32
    )
    assert np.array_equal(sent[:1_000_003].float(), values[:1_000_003])
    assert np.array_equal(sent[1_000_004:].float(), values[1_000_004:].reshape(-1, 3)[ids].ravel())
