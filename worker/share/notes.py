"""Records that outlast a worker's restart, as JSON in the model's notes. Callers hold the client's lock."""

from typing import TypeVar

import msgspec

from hogwild.protocol.messages import Report
from hogwild.worker.client.model import ModelClient

Note = TypeVar("Note", bound=msgspec.Struct)


def read_note(client: ModelClient, name: str, kind: type[Note]) -> Note | None:
    text = client.request(Report).notes.get(name)
    return msgspec.json.decode(text, type=kind) if text else None


def write_note(client: ModelClient, name: str, note: msgspec.Struct) -> None:
    client.request(Report, notes={name: msgspec.json.encode(note).decode()})
