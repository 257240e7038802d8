"""A restarted worker 0 passes through epochs that it has done. That must not spoil what it saved in them.

It overwrites none of that. And after each such epoch its model has weights that `save_state` has kept, so that the
script works out its best score again, and a later epoch that is worse does not replace the best one.
"""

import json
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import MODEL_NAME, SAFE_MODEL_NAME
from safetensors.torch import load_model

from hogwild.protocol import limits
from hogwild.worker import job
from hogwild.worker.optim.session import Session

_NOTE = "saved_states"  # each folder, with the shared loops that had been made when it was last written
_save_state, _save = Accelerator.save_state, Accelerator.save
_sessions: "weakref.WeakKeyDictionary[Any, weakref.ref[Session]]" = weakref.WeakKeyDictionary()
_with_saved_weights: "weakref.WeakSet[Session]" = weakref.WeakSet()


def before_loop(accelerator: Any, session: Session) -> None:
    _sessions[accelerator] = weakref.ref(session)
    if session in _with_saved_weights:
        _with_saved_weights.remove(session)
        with session.call():
            session.replica.discard_edits(list(session.replica.loads.tensors))
            session.replica.remote.discard(session.replica.remote.loaded())


def before_later_loop(accelerator: Any, session: Session) -> None:
    """Loads the first state that was saved here or later, or else the last one. The next loop takes it out again."""
    if not _is_replaying(session):
        return
    saved = sorted((loops, folder) for folder, loops in _saved(session).items() if os.path.isdir(folder))
    if not saved:
        return
    folder = Path(next((each for each in saved if each[0] >= session.feed.loops), saved[-1])[1])
    _with_saved_weights.add(session)
    for number, model in enumerate(accelerator._models):  # noqa: SLF001 (it has no public list)
        ending = f"_{number}" if number else ""
        if not any(map(session.replica.structure.find, model.parameters())):
            continue
        if (file := folder / f"{SAFE_MODEL_NAME}{ending}.safetensors").exists():
            load_model(model, file, strict=False)
        elif (file := folder / f"{MODEL_NAME}{ending}.bin").exists():
            model.load_state_dict(torch.load(file, "cpu", weights_only=True), strict=False)


def _session_of(accelerator: Any) -> Session | None:
    session = _sessions[accelerator]() if accelerator in _sessions else None
    return session if session and session.client.usable and not job.rank() else None


def _is_replaying(session: Session) -> bool:
    return not session.policy.begun and session.feed.edits.were_shared(session.feed.loops + session.feed.is_inside)


def _would_overwrite(accelerator: Any, path: object) -> bool:
    session = _session_of(accelerator)
    return bool(session and isinstance(path, str | os.PathLike) and os.path.exists(path) and _is_replaying(session))


def _saved(session: Session) -> dict[str, int]:
    return dict(json.loads(session.report_progress({}, {}, {}).notes.get(_NOTE, "{}")))


def _save_state_once(accelerator: Any, output_dir: Any = None, *args: Any, **keywords: Any) -> Any:
    if _would_overwrite(accelerator, output_dir):
        return Path(output_dir)
    folder = _save_state(accelerator, output_dir, *args, **keywords)
    if (session := _session_of(accelerator)) and not _is_replaying(session):
        saved, name = _saved(session), os.path.abspath(folder)
        saved.pop(name, None)  # so that it is the newest
        saved[name] = session.feed.loops + session.feed.is_inside
        while len(json.dumps(saved)) > limits.NOTE_LENGTH:
            del saved[next(iter(saved))]
        session.report_progress({}, {}, {_NOTE: json.dumps(saved)})
    return folder


def _save_once(accelerator: Any, obj: object, f: Any, *args: Any, **keywords: Any) -> None:
    """`save_model` calls this too."""
    if not _would_overwrite(accelerator, f):
        _save(accelerator, obj, f, *args, **keywords)


Accelerator.save_state, Accelerator.save = _save_state_once, _save_once
