"""The instruction set that kernels are compiled for. Many CPUs share each level, so machines can share a cache."""

import functools
import os
import platform

import llvmlite.binding as llvm

IS_X86 = platform.machine() == "x86_64"
ATOMICS_ARE_FENCES = IS_X86  # on ARM, a later plain load may pass even a sequentially consistent one
# LLVM's name for each, with what it needs beyond the one before.
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
LEVELS = tuple(_X86_LEVELS) if IS_X86 else ("generic",)


@functools.cache
def level() -> str:
    if os.environ.get("NUMBA_CPU_NAME") in LEVELS:
        return os.environ["NUMBA_CPU_NAME"]
    if not IS_X86:
        return LEVELS[0]
    has, best = llvm.get_host_cpu_features(), LEVELS[0]
    for name, needs in _X86_LEVELS.items():
        if not all(has.get(feature) for feature in needs.split()):
            break
        best = name
    return best


def has_slow_shared_cache() -> bool:
    """True of Intel's server CPUs, where one core reads the L3 cache hardly faster than it reads memory."""
    return level() == "x86-64-v4" and not llvm.get_host_cpu_name().startswith("znver")


def converts_float16(level: str) -> bool:
    return level != "x86-64" and (IS_X86 or platform.machine() == "aarch64")


def machine(level: str) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=level, opt=3, reloc="static" if IS_X86 else "default", jit=True)
