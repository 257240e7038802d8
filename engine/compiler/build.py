"""Compiles a module's kernels to an object file. `calls.cache` runs this in a process of its own."""

import gc
import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from hogwild.engine import compiler
from hogwild.engine.calls import cpu, loader


def _reachable(library: Any, seen: set[Any]) -> Iterator[llvm.ModuleRef]:
    if library in seen:
        return
    seen.add(library)
    if not hasattr(library, "callees"):  # one of numba's own functions
        yield library._get_module_for_linking().clone()  # noqa: SLF001
        return
    yield from (llvm.parse_assembly(str(module)) for module in library.modules)
    for callee in library.callees:
        yield from _reachable(callee, seen)


def _add_list(module: ir.Module, symbol: str, names: Iterable[str]) -> None:
    content = bytearray(" ".join(names).encode() + bytes(1))
    kind = ir.ArrayType(ir.IntType(8), len(content))
    ir.GlobalVariable(module, kind, symbol).initializer = kind(content)


def object_code(namespace: Mapping[str, Any]) -> bytes:
    """Compiles all the kernels that are in a namespace."""
    from numba.core.compiler_lock import global_compiler_lock

    from hogwild.engine.compiler.decorators import Kernel
    from hogwild.engine.compiler.wrappers import emit_wrapper

    kernels = {name: each for name, each in namespace.items() if isinstance(each, Kernel)}
    machine, front, parts, seen = cpu.machine(compiler.LEVEL), ir.Module(), list[Any](), set[Any]()
    front.triple, front.data_layout = machine.triple, str(machine.target_data)
    classes: list[type] = []
    for name, kernel in kernels.items():
        kernel.function.compile(kernel.signature)
        (compiled,) = kernel.function.overloads.values()
        emit_wrapper(front, loader.symbol(name), kernel, compiled, classes)
        with global_compiler_lock:
            parts += _reachable(compiled.library, seen)
    _add_list(front, loader.KERNEL_NAMES, kernels)
    _add_list(front, loader.CLASS_NAMES, (f"{cls.__module__}:{cls.__qualname__}" for cls in classes))
    ir.GlobalVariable(front, ir.IntType(64), loader.SEQUENCE_AT).initializer = ir.IntType(64)(0)

    llvm.initialize_native_asmparser()
    whole = llvm.parse_assembly(str(front))
    exported = {loader.KERNEL_NAMES, loader.CLASS_NAMES, loader.SEQUENCE_AT, *map(loader.symbol, kernels)}
    for part in parts:
        whole.link_in(part)
    for value in (*whole.functions, *whole.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False  # the loops that matter are vectorised by hand
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(whole, passes)
    return bytes(machine.emit_object(whole))


def main(level: str, module: str, rule: str, paced: bool, doubles: bool) -> None:
    gc.disable()
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would load it, to look for BLAS
    compiler.LEVEL, compiler.RULE, compiler.PACED, compiler.DOUBLES = level, rule, paced, doubles
    sys.stdout.buffer.write(object_code(vars(importlib.import_module(f"hogwild.engine.kernels.{module}"))))
    sys.stdout.flush()
    os._exit(0)  # skips freeing numba's objects, which is slow
