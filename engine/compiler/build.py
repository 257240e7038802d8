"""Compiles a module's kernels to object files."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import llvmlite.binding as llvm
import msgspec
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

from hogwild.engine import compiler
from hogwild.engine.calls import cpu, loader
from hogwild.engine.compiler.decorators import Kernel
from hogwild.engine.compiler.forks import side_by_side
from hogwild.engine.compiler.wrappers import emit_wrapper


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


def _empty_module() -> ir.Module:
    machine, module = cpu.machine(compiler.LEVEL), ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _linked(front: ir.Module, libraries: Iterable[Any]) -> llvm.ModuleRef:
    llvm.initialize_native_asmparser()
    whole, seen = llvm.parse_assembly(str(front)), set[Any]()
    with global_compiler_lock:
        for library in libraries:
            for part in _reachable(library, seen):
                whole.link_in(part)
    return whole


def _optimised_object(whole: llvm.ModuleRef, exported: Collection[str]) -> bytes:
    for value in (*whole.functions, *whole.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    machine, tuning = cpu.machine(compiler.LEVEL), llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False  # the loops that matter are vectorised by hand
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(whole, passes)
    return bytes(machine.emit_object(whole))


def _compiled(function: Any, signature: Any) -> Any:
    function.compile(signature)
    return function.overloads[signature.args]


def _object_of_kernels(kernels: Mapping[str, Kernel]) -> bytes:
    front, classes, libraries = _empty_module(), list[type](), []
    for name, kernel in kernels.items():
        compiled = _compiled(kernel.function, kernel.signature)
        emit_wrapper(front, loader.symbol(name), kernel, compiled, classes)
        libraries.append(compiled.library)
    _add_list(front, loader.KERNEL_NAMES, kernels)
    _add_list(front, loader.CLASS_NAMES, (f"{cls.__module__}:{cls.__qualname__}" for cls in classes))
    ir.GlobalVariable(front, ir.IntType(64), loader.SEQUENCE_AT).initializer = ir.IntType(64)(0)
    exported = {loader.KERNEL_NAMES, loader.CLASS_NAMES, loader.SEQUENCE_AT, *map(loader.symbol, kernels)}
    return _optimised_object(_linked(front, libraries), exported)


def _object_apart(function: Any) -> bytes:
    compiled = _compiled(function, function.apart.signature)
    whole = _linked(_empty_module(), [compiled.library])
    whole.get_function(compiled.fndesc.mangled_name).name = function.apart.symbol
    return _optimised_object(whole, {function.apart.symbol})


def object_code(namespace: Mapping[str, Any]) -> bytes:
    """Compiles all the kernels that are in a namespace, for `loader.link`."""
    kernels = {name: each for name, each in namespace.items() if isinstance(each, Kernel)}
    apart = [each for each in namespace.values() if isinstance(each, Dispatcher) and hasattr(each, "apart")]
    jobs = [functools.partial(_object_of_kernels, kernels), *(functools.partial(_object_apart, each) for each in apart)]
    return msgspec.msgpack.encode(side_by_side(jobs))
