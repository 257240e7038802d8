"""Fuzzes the decoder, the reader of edits, or the checkpoint reader. Needs `pip install atheris`.

python tests/fuzz.py decoder -max_total_time=60
python tests/fuzz.py edit -max_total_time=60
python tests/fuzz.py checkpoint -max_total_time=60
"""

import contextlib
import hashlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["hogwild"]):
    from hogwild.engine.calls import merging
    from hogwild.protocol import codec, edits, messages
    from hogwild.protocol.entries import ShardSpec
    from hogwild.protocol.errors import HogwildError
    from hogwild.protocol.model import ModelSpec, TensorSpec
    from hogwild.protocol.payload import with_padding
    from hogwild.server.storage import checkpoint

ROOT = Path(__file__).parent.parent
SAVED = ROOT / "tests/data/format-1/checkpoints/000001"
SHARE = ShardSpec(ModelSpec("SGD", (TensorSpec("w", (2,)), TensorSpec("b", (3, 2), "int8", buffer=True))), 0)


def decode(data):
    for decoder in (codec.decode_request, codec.decode_reply):
        with contextlib.suppress(HogwildError):
            message = decoder(data)
            SHARE.layout(getattr(message, "table", b""), getattr(message, "bfloat16", False))


def edit(data):
    """A header's length, the header and the payload. What is accepted must change only the elements that it names."""
    with contextlib.suppress(HogwildError):
        header, payload = data[1:][: sum(data[:1])], np.frombuffer(data[1 + sum(data[:1]) :], np.uint8).copy()
        if isinstance(message := codec.decode_request(header), messages.Edit):
            for change in list(edits.unpack(SHARE, message, payload)):
                tensor = SHARE.tensors[change.tensor]
                memory = np.zeros((3, tensor.rows, tensor.row_length), tensor.stored)  # with a margin on each side
                merging.apply(change, memory[1].reshape(-1))
                named = np.zeros(memory.shape, bool)
                named[1][slice(None) if change.ids is None else change.ids] = change.mask
                assert not memory[~named].any()


def edit_seeds():
    for method in (edits.ASSIGN, edits.MERGE, edits.ADD):
        for ids in (None, np.array([0, 1])):
            old = np.ones(0 if method == edits.ASSIGN else 1, np.float32)
            change = edits.Change(0, ids, np.array([[True], [False]]), np.full(1, 2, np.float32), old, method)
            header = codec.encode(messages.Edit(model="m", edits=(change.header(),)))
            yield bytes([len(header)]) + header + b"".join(with_padding(change.pieces()))


def read(data):
    """As the manifest, and again under a valid checksum, which the fuzzer could never find by itself."""
    sealed = b'{"format":1,"sha256":"%s","content":%s}' % (hashlib.sha256(data).hexdigest().encode(), data)
    for manifest in (data, sealed):
        (folder / "saved/manifest.json").write_bytes(manifest)
        with contextlib.suppress(HogwildError):
            checkpoint.Checkpoint(folder / "saved")


with tempfile.TemporaryDirectory() as name:
    folder, target = Path(name), {"decoder": decode, "edit": edit, "checkpoint": read}[sys.argv[1]]
    shutil.copytree(SAVED, folder / "saved")
    examples = re.findall(r"```re\w+\n.*?\n\n(.*?)(?:\n\n|```)", (ROOT / "docs/protocol.md").read_text(), re.DOTALL)
    content = (SAVED / "manifest.json").read_bytes().partition(b'"content":')[2][:-1]
    (folder / "corpus").mkdir()
    for number, seed in enumerate({decode: map(bytes.fromhex, examples), edit: edit_seeds(), read: [content]}[target]):
        (folder / "corpus" / str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *sys.argv[2:]], target)
    atheris.Fuzz()
