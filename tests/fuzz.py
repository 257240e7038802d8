"""Fuzzes the decoder or the checkpoint reader. Needs `pip install atheris`.

python tests/fuzz.py decoder -max_total_time=60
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

with atheris.instrument_imports(include=["hogwild"]):
    from hogwild.protocol import codec
    from hogwild.protocol.entries import Share
    from hogwild.protocol.errors import HogwildError
    from hogwild.protocol.model import ModelSpec, TensorSpec
    from hogwild.server.storage import checkpoint

ROOT = Path(__file__).parent.parent
SAVED = ROOT / "tests/data/format-1/checkpoints/000001"
SHARE = Share(ModelSpec("SGD", (TensorSpec("w", (2,)), TensorSpec("b", (3, 2), "int8", buffer=True))), 0)


def decode(data):
    for decoder in (codec.decode_request, codec.decode_reply):
        with contextlib.suppress(HogwildError):
            message = decoder(data)
            SHARE.layout(getattr(message, "table", b""), getattr(message, "bfloat16", False))


def read(data):
    """As the manifest, and again under a valid checksum, which the fuzzer could never find by itself."""
    sealed = b'{"format":1,"sha256":"%s","content":%s}' % (hashlib.sha256(data).hexdigest().encode(), data)
    for manifest in (data, sealed):
        (folder / "saved/manifest.json").write_bytes(manifest)
        with contextlib.suppress(HogwildError):
            checkpoint.Checkpoint(folder / "saved")


with tempfile.TemporaryDirectory() as name:
    folder, target = Path(name), {"decoder": decode, "checkpoint": read}[sys.argv[1]]
    shutil.copytree(SAVED, folder / "saved")
    examples = re.findall(r"```re\w+\n.*?\n\n(.*?)(?:\n\n|```)", (ROOT / "docs/protocol.md").read_text(), re.DOTALL)
    content = (SAVED / "manifest.json").read_bytes().partition(b'"content":')[2][:-1]
    (folder / "corpus").mkdir()
    for number, seed in enumerate(map(bytes.fromhex, examples) if target is decode else [content]):
        (folder / "corpus" / str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *sys.argv[2:]], target)
    atheris.Fuzz()
