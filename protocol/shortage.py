"""Says what a process has run short of, where the system gives only a bare error."""

import contextlib
import errno
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from hogwild.protocol.errors import LimitError

_MEMORY_LIMITS = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}
# For each version of control groups: the file of the limit, and the kinds of memory that cannot be taken back.
_CONTROL_GROUPS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def reason_for(error: OSError | MemoryError) -> str:
    return str(shortage(error, "this process") or getattr(error, "strerror", None) or error)


def memory_limit() -> str | None:
    """As a user would have set it."""
    limits = ((flag, resource.getrlimit(kind)[0]) for flag, kind in _MEMORY_LIMITS.items())
    return next((f"`ulimit {flag}` of {most >> 10}" for flag, most in limits if most != resource.RLIM_INFINITY), None)


def available_memory() -> int:
    """What this process can still take, under the machine's, its control group's and its own limits."""
    machine, own = (_figures(Path(path), 1024) for path in ("/proc/meminfo", "/proc/self/status"))
    left = [machine["MemAvailable"]]
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(most - own.get(used, 0))
    with contextlib.suppress(OSError):  # there may be no control groups
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in _CONTROL_GROUPS:
                left += _left_in_groups(controllers, Path(group.lstrip("/")))
    return max(min(left), 0)


def _left_in_groups(controllers: str, group: Path) -> Iterator[int]:
    limit, held = _CONTROL_GROUPS[controllers]
    for folder in (Path("/sys/fs/cgroup", controllers, each) for each in (group, *group.parents)):
        if (folder / limit).exists() and (most := (folder / limit).read_text().strip()).isdecimal():
            used = _figures(folder / "memory.stat", 1)
            yield int(most) - sum(used.get(name, 0) for name in held)


def _figures(path: Path, unit: int) -> dict[str, int]:
    return {name: unit * int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}


def shortage(error: BaseException, who: str) -> LimitError | None:
    """None if the error has another cause."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if number == errno.ENOMEM:
        detail = f" ({error})" if isinstance(error, MemoryError) and str(error) else ""
        if limit := memory_limit():
            return LimitError(f"{who} is out of memory or address space{detail}: raise its {limit}")
        return LimitError(f"{who} is out of memory, or of mappings (vm.max_map_count){detail}")
    if number in (errno.EMFILE, errno.ENFILE):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return LimitError(f"{who} is out of file descriptors: raise its `ulimit -n` of {most}")
    if number == errno.EFBIG:
        return LimitError(f"{who} cannot make a file that large: raise its `ulimit -f`")
    if number in (errno.ENOSPC, errno.EDQUOT):
        where = f" for {name}" if (name := getattr(error, "filename", None)) else ""
        return LimitError(f"{who} has no room{where}: {os.strerror(number)}. Free some space")
    return None
