"""Where a table's latest rows are. Every call, save, copy and new optimizer finds them here.

| state | the rows are | it comes from |
| --- | --- | --- |
| `held` is set | in this process | `from_pretrained`, a load, a copy, or closing the optimizer of a small table |
| else `home` is set | in that model on the servers | giving the module to an optimizer, or to `hogwild.pull` |
| neither | as `init` draws them | the constructor |

Rows that are held while an optimizer is open are a load, which it has yet to share.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from hogwild.engine import first_rows
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import HogwildError, LimitError, MismatchError
from hogwild.protocol.model import Keyed, NormalInit
from hogwild.protocol.rows import ASSIGN, DELETE
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery import server_process
from hogwild.worker.tables.given import GivenRows, check_room
from hogwild.worker.tables.served import Home, ServedRows
from hogwild.worker.torch_internals import version_of
from hogwild.worker.transports.choice import candidates

SMALL_BYTES = 64 << 20  # a table that every worker can take a copy of, unasked
_PATIENCE_SECONDS = 3.0

Reader = GivenRows | ServedRows

_sources: "weakref.WeakSet[RowSource]" = weakref.WeakSet()


class RowSource:
    def __init__(
        self, rows: int, columns: int, init: NormalInit, keyed: Keyed | None, in_state_dict: bool = True
    ) -> None:
        self.shape, self.keyed, self.in_state_dict = (rows, columns), keyed, in_state_dict
        self.init = msgspec.structs.replace(init, given=0)
        self.has_own_std = False  # else a run that resumes keeps the one that it has
        self.name = "weight"  # for messages
        self.held: GivenRows | None = None
        self.home: Home | None = None  # if rows are held, they were taken from there, and have not changed since
        self.changes = 0  # rises with each push, write and load that this process makes to the servers' rows
        self.expects_rows = False  # its module was loaded from a `state_dict()` that left out trained rows
        self.last_home: Home | None = None  # even if other rows have been loaded since
        self.started_from = 0  # with `in_state_dict=False`: the digest of the rows that it first gave the servers
        self.was_given = False  # it has held rows
        self.readers: list[weakref.ref[Any]] = []  # the `RemoteTable` of each optimizer and `pull`, the newest first
        self._connection: ServedRows | None = None  # to `home`, once those have closed
        # Since the last step: the last copy that a `state_dict()` was given, with its version, and every copy's digest.
        self._lent: tuple[GivenRows, int] | None = None
        self._digests: dict[int, Home] = {}
        _sources.add(self)

    def own_rows(self) -> GivenRows | None:
        """`held`. As in torch, changing the weight of a `state_dict()` in place changes the table."""
        if self._lent and version_of(self._lent[0].weight) != self._lent[1]:
            self.held, self.home, self._lent = self._lent[0], None, None
        return self.held

    def open_reader(self, home: Home | None) -> Any:
        for reference in self.readers:
            if (reader := reference()) is not None and reader.serves(home):
                return reader
        return None

    def trainer(self) -> Any:
        """The reader of the newest open optimizer that has it in a group."""
        return next((reader for each in self.readers if (reader := each()) and reader.trains), None)

    def reader(self) -> Reader:
        if (held := self.own_rows()) is not None:
            return held
        if self.home is None:
            raise HogwildError(
                "this table has no rows yet. First give the model to a hogwild optimizer or to hogwild.pull, or load a"
                " state_dict() that has them"
            )
        return self.open_reader(self.home) or self._connect(self.home)

    @property
    def is_new(self) -> bool:
        return self.own_rows() is None and self.home is None

    def _connect(self, home: Home) -> ServedRows:
        if not (self._connection and self._connection.client.usable and self._connection.home == home):
            client = ModelClient(home.endpoints, home.name, _PATIENCE_SECONDS, candidates)
            self._connection = ServedRows(client, home.tensor)
            weakref.finalize(self._connection, client.close)
        try:
            with (client := self._connection.client).lock:
                client.refresh()
            if lineage_of(client.epoch) != home.lineage:
                raise MismatchError("that model has since been replaced or rolled back")
        except HogwildError as error:
            self._connection = None
            raise HogwildError(
                f"the rows of table {self.name!r} are in model {home.name!r} on the servers, and out of reach: {error}."
                " Call hogwild.pull(model) once a server has them, or load the file that `hogwild export` writes"
            ) from None
        return self._connection

    # Copies.

    def snapshot(self) -> GivenRows:
        """The held rows themselves, or else a copy."""
        rows = self._drawn() if self.is_new else self.reader().snapshot()
        if rows is not self.held and self.home and self.trainer():
            self._digests[rows.digest()] = self.home
        return rows

    @torch.inference_mode(False)
    def _drawn(self) -> GivenRows:
        check_room(self.name, 4 * self.shape[0] * self.shape[1])
        first_rows.draw(self.init, self.shape[1], 0, (weight := np.zeros(self.shape, np.float32)).reshape(-1))
        return GivenRows(torch.from_numpy(weight), torch.from_numpy(np.zeros(0, np.int64)) if self.keyed else None)

    def lend(self, lent_before: Sequence[object]) -> GivenRows:
        """For a `state_dict()`, whose entries so far are given, so that tied tables share one copy."""
        if self.own_rows() is None and self._lent and any(each is self._lent[0].weight for each in lent_before):
            return self._lent[0]
        if self.held is None:
            self._lent = None  # first, since the two may not fit
        if (rows := self.snapshot()) is not self.held:
            self._lent = rows, version_of(rows.weight)
        return rows

    def forget_copies(self) -> None:
        """For when the servers' rows have changed."""
        if self._lent or self._digests:
            self._lent, self._digests = None, {}

    def hold(self, most_bytes: float = math.inf) -> int:
        """Takes the rows from their home, which may go, if they fit. Returns their size."""
        if not (self.in_state_dict and self.own_rows() is None and self.home):
            return 0
        with contextlib.suppress(HogwildError):  # whatever needs them later says why they are out of reach
            reader = self.open_reader(self.home) or self._connect(self.home)
            if (size := int(reader.nbytes())) <= most_bytes:
                if size > SMALL_BYTES and reader.is_as_drawn:
                    self.init, self.home = reader.spec.init or self.init, None
                else:
                    self.held = reader.snapshot()
                self.forget_copies()
                return size
        return 0

    def for_new_model(self) -> GivenRows | None:
        """The rows to register. None if the servers can draw them."""
        if self.is_new:
            return None
        if isinstance(reader := self.reader(), ServedRows) and reader.is_as_drawn:
            self.init = reader.spec.init or self.init
            return None
        rows = reader.snapshot()
        return rows if rows.rows() else None

    # Changes.

    def load(self, rows: GivenRows) -> None:
        """Rows that were swapped out for an evaluation, and are now back, are no load."""
        self.check_fits(rows.rows())
        self._lent, self.expects_rows, self.was_given = None, False, True
        if self._digests and self.open_reader(home := self._digests.get(rows.digest())):
            self.held, self.home = None, home
        else:
            self.held, self.home = rows, None

    def check_fits(self, count: int) -> None:
        if self.keyed and count > (self.keyed.max_rows or count):
            raise LimitError(f"table {self.name!r} has max_rows={self.keyed.max_rows}, too few for {count:,} rows")

    def move_to(self, home: Home) -> None:
        """The servers now have its rows, or rows that take their place."""
        if self.held is not None and not (self.in_state_dict or self.started_from):
            self.started_from = self.held.digest()
        self.held, self.home, self.last_home, self._connection = None, home, home, None
        self.forget_copies()

    def write(self, ids: np.ndarray, rows: np.ndarray | None) -> None:
        """Assigns rows to ids that are in rising order, or with no `rows` deletes theirs. It writes here and there."""
        served, written = self._run_to_write(), None
        if self.own_rows() is not None or not served:
            self.check_fits((written := self.snapshot().written(ids, rows)).rows())
        if served:
            served.write(DELETE if rows is None else ASSIGN, ids, rows)
            self.changes += 1
            for reader in (each for reference in self.readers if (each := reference()) and each.trains):
                reader.note_write(ids if rows is None else ids[:0])
        self.held, self.home = written, self.home if served else None
        self.forget_copies()

    def _run_to_write(self) -> ServedRows | None:
        """That of the optimizer or the `pull` that this very table was given to. A copy has none."""
        if self.own_rows() is None:
            return None if self.home is None else self.open_reader(self.home) or self._connect(self.home)
        if self.last_home:
            with contextlib.suppress(HogwildError):  # its server has gone, so these are the only rows
                return self.open_reader(self.last_home) or self._connect(self.last_home)
        return None


def hold_rows_from(endpoint: str, name: str | None = None) -> None:
    """Before this process stops that server, or deletes that model: for the tables that it has trained there."""
    for source in list(_sources) if threading.main_thread().is_alive() else ():
        if source.changes and source.home and endpoint in source.home.endpoints and name in (None, source.home.name):
            source.hold()
            source.last_home = None


server_process.before_stopping.append(hold_rows_from)
