"""Links a unit's machine code into this process, and makes its kernels callable."""

import contextlib
import ctypes
import os
import pkgutil
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm
import msgspec

from hogwild.engine.calls import cache, cpu
from hogwild.engine.calls.cache import Unit
from hogwild.protocol.errors import HogwildError

Kernels = dict[str, Any]
# Every unit has these symbols, and `symbol(name)` for each of its kernels.
KERNEL_NAMES = "kernel_names"  # a string, with spaces between the names
CLASS_NAMES = "class_names"  # likewise: the classes that arguments are checked against, each as `module:name`
SEQUENCE_AT = "sequence_at"  # a word, which gets the result of `_sequence_at`

_FAST_CALL_WITH_KEYWORDS = 0x82
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)

_loaded: dict[Unit, Kernels] = {}
_loading: dict[Unit, threading.RLock] = {}
os.register_at_fork(after_in_child=_loading.clear)


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


def symbol(name: str) -> str:
    return f"kernel_{name}"


def _never_free(thing: object) -> None:
    """An optimizer may still call a kernel while the interpreter is clearing this module at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def new_engine(source: str = "") -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), cpu.machine(cpu.level()))
    _never_free(engine)
    return engine


def _sequence_at() -> int:
    """Returns the offset of `rseq_cs` from the thread pointer, or zero before glibc 2.35 and Linux 4.18."""
    libc = ctypes.CDLL(None)
    if not (hasattr(libc, "__rseq_size") and ctypes.c_uint.in_dll(libc, "__rseq_size").value):
        return 0
    return ctypes.c_ssize_t.in_dll(libc, "__rseq_offset").value + 8


def _read_list(engine: llvm.ExecutionEngine, symbol: str) -> list[str]:
    return ctypes.string_at(engine.get_global_value_address(symbol)).decode().split()


def link(code: bytes) -> Kernels:
    engine, kernels = new_engine(), {}
    for part in msgspec.msgpack.decode(code, type=list[bytes]):
        engine.add_object_file(llvm.ObjectFileRef.from_data(part))
    engine.finalize_object()
    ctypes.c_int64.from_address(engine.get_global_value_address(SEQUENCE_AT)).value = _sequence_at()
    classes = tuple(map(pkgutil.resolve_name, _read_list(engine, CLASS_NAMES)))
    for name in _read_list(engine, KERNEL_NAMES):
        method = _MethodDef(name.encode(), engine.get_function_address(symbol(name)), _FAST_CALL_WITH_KEYWORDS)
        _never_free(method)
        kernels[name] = _new_function(ctypes.addressof(method), classes, None)
    return kernels


def _load_all(units: Iterable[Unit]) -> None:
    missing = sorted({unit for unit in units if unit not in _loaded})
    with contextlib.ExitStack() as locks:
        for unit in missing:
            locks.enter_context(_loading.setdefault(unit, threading.RLock()))
        missing = [unit for unit in missing if unit not in _loaded]
        for unit, code in cache.machine_code(missing, cpu.level()).items():
            _loaded[unit] = link(code)


def load(unit: Unit) -> Kernels:
    if unit not in _loaded:
        _load_all([unit])
    return _loaded[unit]


def is_loaded(unit: Unit) -> bool:
    return unit in _loaded


def is_compiled(unit: Unit) -> bool:
    """Whether `load` can do without compiling."""
    return unit in _loaded or cache.cached(unit, cpu.level()) is not None


def load_in_background(*units: Unit) -> None:
    def load_all() -> None:
        with contextlib.suppress(HogwildError):  # a caller that needs a unit gets the same error
            _load_all(units)

    threading.Thread(target=load_all, name="hogwild-compile", daemon=True).start()


def load_together(first: Unit, *others: Unit) -> None:
    """If `first` needs compiling, the others are compiled meanwhile on another core."""
    if not is_compiled(first):
        load_in_background(*others)
    load(first)
    _load_all(others)


def on_first_use(namespace: dict[str, Any], unit: Unit) -> Callable[[str], Any]:
    """Returns a module's `__getattr__`, which loads the unit and stores the kernel in the module's `namespace`."""

    def find(name: str) -> Any:
        if name.startswith("_") or name not in (kernels := load(unit)):
            raise AttributeError(f"there is no kernel {name!r} in {unit}")
        return namespace.setdefault(name, kernels[name])

    return find


def lazy_module(name: str) -> Any:
    """Returns a module that holds only `UNIT` and that unit's kernels."""
    namespace = vars(module := types.ModuleType(name))
    namespace.update(UNIT=Unit(name), __getattr__=on_first_use(namespace, Unit(name)))
    return module
