"""Edits as docs/protocol.md gives them, with none of hogwild's code."""

from typing import NamedTuple

import numpy as np

ASSIGN, MERGE, ADD = range(3)


def padded(array):
    return array.tobytes() + bytes(-array.nbytes % 8)


class Change(NamedTuple):
    """`new` and `old` are the rows named, or the whole tensor. The elements that differ are edited."""

    new: np.ndarray
    old: np.ndarray
    method: int = MERGE
    tensor: int = 0
    ids: list | None = None

    def header(self):
        rows = -1 if self.ids is None else len(self.ids)
        return {
            "tensor": self.tensor,
            "rows": rows,
            "elements": int((self.new != self.old).sum()),
            "method": self.method,
        }

    def payload(self):
        mask = self.new != self.old
        pieces = [np.array(self.ids or [], "<i8"), np.packbits(mask, bitorder="little"), self.new[mask]]
        return b"".join(map(padded, pieces if self.method == ASSIGN else [*pieces, self.old[mask]]))

    def applied_to(self, weights):
        rows, result = slice(None) if self.ids is None else self.ids, weights.copy()
        now, new, old = (each.astype(np.float64) for each in (weights[rows], self.new, self.old))
        edit, others = new - old, now - old
        larger = np.where(abs(edit) >= abs(others), new, now)
        merged = {ASSIGN: new, ADD: now + edit, MERGE: np.where(edit * others >= 0, larger, now + edit)}[self.method]
        result[rows] = np.where(new != old, merged, now)
        return result


def floats(*values):
    return np.array(values, "<f4")


def send_edit(client, *changes, seq=None, **fields):
    client.seq = seq or client.seq + 1
    usual = {"edits": [change.header() for change in changes], "seq": client.seq}
    client.send("edit", b"".join(change.payload() for change in changes), **client.member | usual | fields)


def edit(client, *changes, **fields):
    send_edit(client, *changes, **fields)
    return client.receive()


def request(client, kind, payload=b"", **fields):
    """Any other that a worker numbers."""
    client.seq += 1
    return client.ask(kind, payload, **client.member | {"seq": client.seq} | fields)


def register(client, **arrays):
    """Integers are buffers. Returns the arrays, in order."""
    tensors = [
        {"name": name, "shape": each.shape, "dtype": each.dtype.name, "buffer": each.dtype.kind != "f"}
        for name, each in arrays.items()
    ]
    payload = b"".join(map(padded, arrays.values()))
    assert "spec" in client.ask("register", payload, model=client.model, spec={"rule": "SGD", "tensors": tensors})
    return list(arrays.values())


def assert_weights(client, expected):
    reply = client.ask("fetch", model=client.model, arrays=[[index, "weights"] for index in range(len(expected))])
    offset = 0
    for array in expected:
        found = np.frombuffer(reply["payload"], array.dtype, array.size, offset).reshape(array.shape)
        assert np.array_equal(found, array), f"{(found != array).sum()} elements differ: {found} is not {array}"
        offset += len(padded(array))
