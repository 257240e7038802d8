"""Machine code on disk. A child process compiles what is missing, once, however many processes want it."""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from hogwild.engine.memory import replace_file
from hogwild.protocol import entries, limits, lookups, rules, staleness
from hogwild.protocol.errors import HogwildError

log = logging.getLogger("hogwild")

_COMPILING_SECONDS, _SILENT_SECONDS = 900, 30
_CHECKSUM_BYTES = 32
CODE_FOLLOWS = b"\0machine code\0"  # in the compiler's output, since a site's start-up hooks may print first


class Unit(NamedTuple):
    """The kernels of one module of `engine.kernels`. The other fields leave out what a model does not need."""

    module: str
    rule: str = ""  # a module of `engine.rules`; empty for all
    paced: bool = True
    doubles: bool = True

    @property
    def variant(self) -> tuple[str, bool, bool]:
        return self.rule, self.paced, self.doubles

    def __str__(self) -> str:
        if not self.rule:
            return self.module
        return "-".join([self.module, self.rule, *["paced"] * self.paced, *["float64"] * self.doubles])


@functools.cache
def _source_digest() -> str:
    """Covers every file whose code or constants can end up in a kernel."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources += [Path(str(module.__file__)) for module in (entries, limits, lookups, rules, staleness)]
    interpreter = f"{sys.implementation.cache_tag}{sys.abiflags}".encode()
    return hashlib.sha256(b"".join([interpreter, *(path.read_bytes() for path in sources)])).hexdigest()[:12]


def _places(unit: Unit, level: str) -> list[Path]:
    """Returns paths in the folders that numba's own cache would use, best first."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        folders = [Path(chosen, "hogwild")]
    else:
        # A relative path, such as the "~" of a user with no home, would load code from the working directory.
        homes = filter(os.path.isabs, (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")))
        folders = [Path(__file__).parent / "__pycache__", *(Path(home, "hogwild") for home in list(homes)[:1])]
    return [folder / f"{unit}.{level}.{_source_digest()}.kernels" for folder in folders]


def cached(unit: Unit, level: str) -> bytes | None:
    """A unit that leaves nothing out can stand in for any variant of it. Only `everything` compiles one."""
    for path in (*_places(unit, level), *_places(Unit(unit.module), level)):
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0, os.stat(__file__).st_uid):
                    continue  # another user's code, as in a home that several share
                content = file.read()
            if hashlib.sha256(code := content[_CHECKSUM_BYTES:]).digest() == content[:_CHECKSUM_BYTES]:
                return code
    return None


def is_writable(unit: Unit, level: str) -> bool:
    for path in _places(unit, level):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        if os.access(path.parent, os.W_OK):
            return True
    return False


def _wait_for(lock: IO[str]) -> None:
    """For as long as the holder goes on writing to it. One that is paused does not, and then both compile."""
    size, deadline = -1, 0.0
    with contextlib.suppress(OSError):  # this file system has no locks
        while True:
            with contextlib.suppress(BlockingIOError, PermissionError):
                return fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forks do not inherit it
            if (now := os.fstat(lock.fileno()).st_size) != size:
                size, deadline = now, time.monotonic() + _SILENT_SECONDS
            elif time.monotonic() > deadline:
                return None
            time.sleep(0.02)


@contextlib.contextmanager
def _showing_progress(lock: IO[str]) -> Iterator[None]:
    def write() -> None:
        with contextlib.suppress(OSError):
            while not is_done.wait(_SILENT_SECONDS / 20):
                os.write(lock.fileno(), b".")

    is_done = threading.Event()
    (thread := threading.Thread(target=write, name="hogwild-compile-lock", daemon=True)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


@contextlib.contextmanager
def _locked_cache_path(unit: Unit, level: str) -> Iterator[Path | None]:
    for path in _places(unit, level):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = path.with_suffix(".lock").open("a")
        except OSError:
            continue
        with lock:
            _wait_for(lock)
            with _showing_progress(lock):
                yield path
        return
    yield None


def machine_code(units: Iterable[Unit], level: str) -> dict[Unit, bytes]:
    """Starting the compiler takes longer than most units do, so it starts once for all that are missing."""
    found, paths = {}, {}
    with contextlib.ExitStack() as locks:
        for unit in sorted(set(units)):  # in one order, so that no two processes wait for each other
            if not (code := cached(unit, level)):
                path = locks.enter_context(_locked_cache_path(unit, level))
                if not (code := cached(unit, level)):
                    paths[unit] = path
                    continue
            found[unit] = code
        if not paths:
            return found
        is_kept = all(paths.values())
        how_often = "once" if is_kept else "at every start, until NUMBA_CACHE_DIR names a folder that can be written"
        pushes = [unit for unit in paths if unit.module == "push"]  # any other takes about a second
        names, loudness = ", ".join(map(str, pushes or paths)), logging.WARNING if pushes else logging.DEBUG
        log.log(loudness, "compiling hogwild's %s kernels, which takes a few seconds, %s", names, how_often)
        for (unit, path), code in zip(paths.items(), _compile(list(paths), level), strict=True):
            found[unit] = code
            if path:
                with contextlib.suppress(OSError, HogwildError):
                    replace_file(path, hashlib.sha256(code).digest() + code)
    return found


def _compile(units: Sequence[Unit], level: str) -> list[bytes]:
    names = ", ".join(map(str, units))
    paths = [*filter(None, sys.path), str(Path(sys.modules["hogwild"].__path__[0]).parent)]
    script = (
        f"import sys; sys.path[:] = {list(map(str, paths))!a}; from hogwild.engine.compiler.process import main;"
        f" main({level!r}, {list(map(tuple, units))!r})"
    )
    # numba's own settings, such as NUMBA_DISABLE_JIT, are meant for the user's code.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", script], env=environment | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMPILING_SECONDS, start_new_session=True,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HogwildError(f"cannot compile the {names} kernels: {error}") from None
    if (signal := -result.returncode) > 0:
        raise HogwildError(f"signal {signal} ended the compiling of {names}, perhaps for lack of memory; try again")
    if result.returncode or CODE_FOLLOWS not in result.stdout:
        why = result.stderr.decode(errors="replace")[-4000:]
        raise HogwildError(f"compiling the {names} kernels failed, with code {result.returncode}: {why}")
    return msgspec.msgpack.decode(result.stdout.partition(CODE_FOLLOWS)[2], type=list[bytes])
