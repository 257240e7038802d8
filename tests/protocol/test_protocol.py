"""The codec in memory, the documented example, and bad messages against a real server."""

import concurrent.futures
import json
import re
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch
import zmq
from commands import cli
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, RawClient, error_line, model_status

import hogwild
from hogwild.protocol import address, codec, limits, messages, payload
from hogwild.protocol.errors import ProtocolError
from hogwild.protocol.model import TensorSpec, row_ranges
from hogwild.protocol.rules import RULES, Options

counts = st.integers(0, 2**60 - 1)
names = st.text(min_size=1, max_size=20)
options = st.builds(Options, lr=st.floats(0, 1e9), beta1=st.floats(0, 0.99), amsgrad=st.booleans())
requests = st.one_of(
    st.builds(
        messages.Push,
        model=names,
        worker=counts,
        seq=st.integers(0, limits.GROWING - 1),
        table=st.binary(),
        groups=st.tuples(options, options),
    ),
    st.builds(
        messages.Edit,
        model=names,
        load=counts,
        final=st.booleans(),
        edits=st.tuples(st.builds(messages.Edited, counts, counts, counts, st.integers(0, 2), st.floats(0, 1))),
    ),
    st.builds(messages.Leave, model=names, seq=st.integers(0, limits.GROWING - 1)),
    st.builds(messages.Join, id=counts, model=names, token=counts.filter(bool)),
    st.builds(messages.Report, model=names, metrics=st.dictionaries(names, st.lists(st.floats(allow_nan=False)))),
    st.builds(
        messages.Store,
        model=names,
        size=counts,
        arrays=st.tuples(st.tuples(counts, names)),
        load=counts,
        unbounded=st.tuples(counts),
    ),
)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)


@given(requests)
def test_messages_survive_the_codec(message):
    assert codec.decode_request(codec.encode(message)) == message


@settings(max_examples=300)
@given(requests, st.data())
def test_a_damaged_header_decodes_or_is_a_protocol_error(message, data):
    fields = msgpack.unpackb(codec.encode(message))
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(anything)
    header = msgpack.packb(fields)
    header = header[: data.draw(st.sampled_from([None, None, 5, -1]))]
    try:
        decoded = codec.decode_request(header)
    except ProtocolError:
        return
    assert isinstance(decoded, messages.REQUESTS)
    assert codec.decode_request(codec.encode(decoded)).v == 2  # what got through is a valid message


@pytest.mark.parametrize(
    ("decode", "kind", "field"),
    [
        (codec.decode_request, "push", "groups"),
        (codec.decode_request, "fetch", "arrays"),
        (codec.decode_request, "edit", "edits"),
        (codec.decode_request, "store", "unbounded"),
        (codec.decode_request, "ping", "id"),
        (codec.decode_reply, "done", "steps"),
        (codec.decode_reply, "description", "live"),
    ],
)
def test_a_header_that_claims_a_huge_array_takes_no_memory(decode, kind, field):
    header = msgpack.packb({"type": kind, "v": 2, field: []})[:-1] + b"\xdd\x08\x00\x00\x00"
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            decode(header)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@settings(max_examples=40)
@given(st.lists(st.integers(0, 20) | st.integers(limits.PART_BYTES - 20, limits.PART_BYTES + 20), max_size=6))
def test_pieces_survive_framing(sizes):
    pieces = [np.random.default_rng(size).bytes(size) for size in sizes]
    frames = [b"".join(part) for part in payload.parts(pieces)]
    assert b"".join(frames) == b"".join(piece + bytes(-len(piece) % 8) for piece in pieces)
    assert all(len(frame) == limits.PART_BYTES for frame in frames[:-1])
    into = [memoryview(bytearray(size)) for size in sizes]
    scatter = payload.Scatter(into)
    for frame in frames:
        scatter.feed(memoryview(frame))
    assert [bytes(view) for view in into] == pieces


def test_bfloat16_rounds_as_torch_does():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    bits[:4] = 0xFFFFFFFF, 0x7F800000, 0x3F808000, 0x3F818000  # a NaN that would carry, infinity, two ties
    result = (np.frombuffer(payload.to_bfloat16(bits.data), np.uint16).astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(result, torch.from_numpy(bits.view(np.float32)).bfloat16().float())


@given(st.lists(st.lists(st.integers(0, 300), max_size=2), min_size=1, max_size=12), st.integers(1, 5))
def test_shards_hold_every_row_once_and_about_as_much_as_each_other(shapes, count):
    tensors = [TensorSpec(str(number), tuple(shape)) for number, shape in enumerate(shapes)]
    held = row_ranges(tensors, count)
    for index, tensor in enumerate(tensors):
        assert [row for shard in held for row in shard[index]] == list(range(tensor.rows))
    assert [shard[:-1] for shard in held] == row_ranges(tensors[:-1], count)
    loads = [sum(4 * len(rows) * t.row_length for rows, t in zip(shard, tensors, strict=True)) for shard in held]
    assert max(loads) - min(loads) <= 16384 + sum(4 * tensor.row_length for tensor in tensors)


def test_addresses():
    assert address.parse_list(" localhost:1, tcp://[::1]:2,ipc:///a b") == [
        "tcp://localhost:1",
        "tcp://[::1]:2",
        "ipc:///a b",
    ]
    for bad in (
        "",
        "host",
        "host:0",
        "host:65536",
        "*:1",
        "http://host:1",
        "ipc://",
        "ipc://@a",
        "ipc:///" + "a" * 107,
    ):
        with pytest.raises(ValueError, match="bad address"):
            address.parse(bad)


def test_the_documented_example(serve):
    blocks = re.findall(r"```(?:request|reply)\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.DOTALL)
    examples = []
    for shown, *frames in (block.split("\n\n") for block in blocks):
        header, frames = json.loads(shown), [bytes.fromhex(frame) for frame in frames]
        if "table" in header:
            header["table"] = struct.pack("<4q", *header["table"])
        assert msgpack.unpackb(frames[0]) == header
        examples.append(frames)
    register, join, push, done = examples
    with RawClient(serve().address) as client:
        client.socket.send_multipart(register)
        assert client.receive()["spec"]["tensors"] == [{"name": "w", "shape": [2]}]
        client.socket.send_multipart(join)
        joined = client.receive()
        for field, shown in (("worker", b"\x05"), ("epoch", b"\x06")):
            push[0] = push[0].replace(field.encode() + shown, field.encode() + msgpack.packb(joined[field]))
        client.socket.send_multipart(push)
        assert client.socket.recv_multipart() == done


def test_every_message_and_field_is_documented():
    text = (ROOT / "docs/protocol.md").read_text()
    for kind in (*messages.REQUESTS, *messages.REPLIES):
        for word in (kind.__struct_config__.tag, *kind.__struct_fields__):
            assert f"`{word}`" in text or f'"{word}"' in text


def test_every_rule_state_and_hyperparameter_is_documented():
    text = (ROOT / "docs/protocol.md").read_text()
    for word in (*RULES, *Options.__struct_fields__, *(name for rule in RULES.values() for name in rule.state_names)):
        assert f"`{word}`" in text


@pytest.fixture
def client(at):
    with RawClient(at["address"], at["name"]) as client:
        client.register(4, "Adam", ["exp_avg", "exp_avg_sq"])
        client.join().push([1, 2, 3, 4], groups=[{"lr": 0.1, "beta1": 0.9, "beta2": 0.99}])
        everything = {"model": client.model, "arrays": [[0, "weights"], [0, "exp_avg"], [0, "exp_avg_sq"]]}
        before = client.ask("fetch", **everything)
        yield client
        assert client.ask("fetch", **everything) | {"id": 0} == before | {"id": 0}
        assert client.push([1, 1, 1, 1])["version"] == 2


def table(*entries):
    return np.array(entries, "<i8").tobytes()


@pytest.mark.parametrize(
    ("gradient", "fields", "code", "words"),
    [
        ([1, 2, 3, np.nan], {}, "rejected", "tensor 'w'"),
        ([-np.inf, 2, 3, 4], {}, "rejected", "tensor 'w'"),
        ([1, 2, 2.0**64, 4], {}, "rejected", "square overflows"),
        ([1, 2], {}, "malformed", "tensor 'w': wrong shape"),
        ([1, 2], {"table": table(0, 0, -1, 4)}, "malformed", "'size'"),
        ([1] * 4, {"table": table(1, 0, -1, 4)}, "malformed", "no tensor 1"),
        ([1] * 4, {"table": table(-1, 0, -1, 4)}, "malformed", "no tensor -1"),
        ([1] * 4, {"table": table(0, 1, -1, 4)}, "malformed", "'groups'"),
        ([1] * 4, {"table": table(0, -1, -1, 4)}, "malformed", "only whole buffers"),
        ([1] * 4, {"table": table(0, 0, 2**62, 2**62)}, "malformed", "rows named"),
        ([1] * 8, {"table": table(0, 0, -1, 4) * 2}, "malformed", "twice"),
        ([1] * 4, {"table": table(0, 0, 1, 1)}, "rejected", "row ids"),
        ([0] * 6, {"table": table(0, 0, 2, 2)}, "rejected", "row ids"),
        ([1] * 4, {"table": b"odd"}, "malformed", "'table'"),
        ([1] * 4, {"table": "text"}, "malformed", "table"),
        ([1] * 4, {"groups": [{"lr": float("nan")}]}, "malformed", "lr"),
        ([1] * 4, {"groups": [{"lr": 1, "beta2": 1}]}, "malformed", "beta2"),
        ([1] * 4, {"v": 3}, "malformed", "version 3"),
        ([1] * 4, {"colour": 1}, "malformed", "colour"),
        ([1] * 4, {"size": 8}, "malformed", "'size'"),
        ([1] * 4, {"size": 24}, "malformed", "'size'"),
        ([1] * 4, {"size": 2**59}, "limit", "max-memory"),
        ([1] * 4, {"worker": 12345}, "expired", "12345"),
        ([1] * 4, {"worker": 0}, "expired", "not joined"),
        ([1] * 4, {"epoch": 0}, "restored", "'epoch'"),
        ([1] * 4, {"model": "another"}, "absent", "'another'"),
        ([], {"table": table(0, 0, -1, 4), "buffer": 5}, "detached", "'buffer'"),
    ],
)
def test_a_bad_push_is_refused_whole(client, gradient, fields, code, words):
    reply = client.push(gradient, **fields)
    assert (reply["type"], reply["code"]) == ("error", code)
    assert words in reply["message"]


@pytest.mark.parametrize(
    ("frames", "code", "words"),
    [
        ([b""], "malformed", "not msgpack"),
        ([b"\x80\x04\x95 a pickle", b"more", b"frames"], "malformed", "not msgpack"),
        ([b"\xdd\xff\xff\xff\xff"], "malformed", "not msgpack"),
        ([b"\x81\xa1v" + b"\x91" * 1000 + b"\x01"], "malformed", "'v'"),
        ([msgpack.packb([1])], "malformed", "not a msgpack map"),
        ([msgpack.packb({"v": 2, "type": "done"})], "malformed", "'type'"),
        ([msgpack.packb({"v": 2, "type": "join"})], "malformed", "model"),
        ([msgpack.packb({"v": 2, "type": "status", "size": 8})], "malformed", "'size'"),
        ([msgpack.packb({"v": 2, "type": "status"}), b"", b"x", b"y"], "malformed", "'size'"),
        ([bytes(limits.HEADER_BYTES + 1)], "limit", "header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_gets_an_error(client, frames, code, words):
    client.socket.send_multipart(frames)
    reply = client.receive()
    assert reply["code"] == code
    assert words in reply["message"]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("weights", np.nan, "NaN"), ("exp_avg_sq", -1, "negative"), ("sum", 1, "no array 'sum'")],
)
def test_a_bad_store_is_refused_whole(client, name, value, words):
    client.seq += 1
    values = np.array([9] * 7 + [value], "<f4").tobytes()
    reply = client.ask("store", values, arrays=[[0, "exp_avg"], [0, name]], seq=client.seq, **client.member)
    assert words in reply["message"]


@pytest.mark.parametrize("elements", [4, 3_000_000])
def test_duplicates_are_only_answered_and_older_requests_refused(at, elements):
    with RawClient(at["address"], at["name"]) as first, RawClient(at["address"], at["name"]) as second:
        first.register(elements)
        joined = first.ask("join", model=at["name"], token=1, staleness="plain")
        first.member = second.member = {"model": at["name"], "worker": joined["worker"], "epoch": joined["epoch"]}
        for seq in (1, 2, 3):
            first.send_push(np.ones(elements), seq)
            second.send_push(np.ones(elements), seq)
            replies = [first.receive(), second.receive(), first.push(np.ones(elements), seq)]
            assert {(reply["version"], reply["payload"]) for reply in replies} == {
                (seq, np.full(elements, -seq, "<f4").tobytes())
            }
        assert "stale" in first.push(np.ones(elements), 2)["message"]
        for _ in range(2):
            assert first.push(np.full(elements, np.nan), 4)["code"] == "rejected"
            assert first.push(np.ones(elements), 4)["code"] == "rejected"
        for _ in range(2):
            assert first.ask("report", counts={"steps": 7}, seq=5, **first.member)["counters"] == {"steps": 7}
        assert (first.weights() == -3).all()
        assert model_status(at)["rejected"] == 1


@pytest.mark.parametrize("fields", [{"type": "describe", "model": "default"}, {"type": "unknown", "field": 1}])
@pytest.mark.parametrize("version", [1, 3])
def test_a_worker_of_another_version_is_told_so_in_answer_to_its_request(client, version, fields):
    client.socket.send(msgpack.packb({"v": version, "id": 77, **fields}))
    reply = client.receive()
    assert (reply["v"], reply["id"], reply["type"]) == (2, 77, "error")
    assert re.search(f"version {version}.* version 2.*same", reply["message"])


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("who", ["an optimizer", "pull", "status"])
def test_a_server_of_another_version_is_one_error_with_no_retry(version, who):
    model = torch.nn.Linear(1, 1)

    def connect():
        if who == "status":
            return error_line(cli("status", "--address", address))
        with pytest.raises(hogwild.HogwildError) as caught:
            (hogwild.pull if who == "pull" else hogwild.SGD)(model, address=address)
        return str(caught.value)

    with zmq.Context.instance().socket(zmq.ROUTER) as other, concurrent.futures.ThreadPoolExecutor(1) as thread:
        other.linger, other.rcvtimeo = 0, 30_000
        address = f"127.0.0.1:{other.bind_to_random_port('tcp://127.0.0.1')}"
        result, (peer, header) = thread.submit(connect), other.recv_multipart()
        refusal = {"type": "error", "v": version, "id": msgpack.unpackb(header)["id"], "code": "malformed"}
        other.send_multipart([peer, msgpack.packb(refusal | {"message": "field 'v': got protocol version 2"})])
        assert re.search(f"version {version}.* version 2.*same", result.result(30))  # well within its timeout


def test_an_outline_cannot_place_a_tensor_that_the_model_lacks(client):
    client.seq += 1
    assert (
        "no tensor 1" in client.ask("arrange", outline={"places": {1: {}}}, seq=client.seq, **client.member)["message"]
    )
    assert client.ask("inspect", model=client.model)["outline"] == {}
