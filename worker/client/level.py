"""A worker's side of being kept level: it waits for the first shard's word, unless it is exempt."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence

from hogwild.protocol.messages import Level
from hogwild.worker.client.shard import ShardClient

OnEachShard = Callable[[Callable[[ShardClient], None]], object]

_waiters: "weakref.WeakSet[LevelWaiter]" = weakref.WeakSet()  # of this process's workers
_waiters_lock = threading.RLock()  # the collector may close an optimizer in a thread that holds it


def _note_fork() -> None:
    global _waiters_lock
    _waiters_lock = threading.RLock()
    _waiters.clear()


os.register_at_fork(after_in_child=_note_fork)


class LevelWaiter:
    def __init__(self, shards: Sequence[ShardClient]) -> None:
        self._shards, self._first = shards, shards[0]
        self._thread = threading.get_ident()  # the one that last stepped it, as far as is known
        self._exempt_as: list[int] = []  # its ids on the shards, if they have been told that it is exempt

    def join(self) -> None:
        with _waiters_lock:
            _waiters.add(self)

    def leave(self) -> None:
        with _waiters_lock:
            _waiters.discard(self)

    def has_work(self, has_like_data: bool) -> bool:
        """Whether `wait` may have anything to ask or to tell."""
        if has_like_data:
            return self._exempt_as != [shard.worker for shard in self._shards]
        return self._first.is_unlike or bool(self._exempt_as)

    def _shares_its_thread(self) -> bool:
        """Workers that take turns in one thread would wait for each other in vain."""
        with _waiters_lock:
            others = [each for each in _waiters if each is not self]
        model = self._thread, self._first.epoch
        return any((each._thread, each._first.epoch) == model for each in others)  # noqa: SLF001 (its own class)

    def wait(self, on_each_shard: OnEachShard, has_like_data: bool, made: int, thread: int | None) -> bool:
        """`thread` is the one that steps this worker, if it is not the caller. Returns whether it was kept level."""
        self._thread = thread or threading.get_ident()
        is_exempt = has_like_data or self._shares_its_thread()
        exempt_as = [shard.worker for shard in self._shards] if is_exempt else []
        is_news = exempt_as != self._exempt_as

        def ask(shard: ShardClient) -> None:
            if is_news or shard is self._first:  # only that one holds its reply, but each must know who is exempt
                shard.request(Level(model=shard.name, exempt=is_exempt, made=made))

        if is_news or not is_exempt:
            on_each_shard(ask)
            self._exempt_as = exempt_as
        return self._first.is_unlike and not is_exempt
