"""Compiles the kernels, and supplies what they need beyond plain numba as LLVM instructions.

The names below say which variant is being compiled. `process` sets them before it imports any kernel.
"""

from hogwild.engine.calls import cpu

LEVEL = cpu.level()
RULE = ""  # the one module of `engine.rules` to include; empty for all
PACED = DOUBLES = True  # whether to include pacing, and float64
