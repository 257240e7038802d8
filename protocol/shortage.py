"""Says what a process has run short of, where the system gives only a bare error."""

import errno
import os
import resource

from hogwild.protocol.errors import LimitError

_MEMORY_LIMITS = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}


def reason_for(error: OSError | MemoryError) -> str:
    return str(shortage(error, "this process") or getattr(error, "strerror", None) or error)


def memory_limit() -> str | None:
    """As a user would have set it."""
    limits = ((flag, resource.getrlimit(kind)[0]) for flag, kind in _MEMORY_LIMITS.items())
    return next((f"`ulimit {flag}` of {most >> 10}" for flag, most in limits if most != resource.RLIM_INFINITY), None)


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
