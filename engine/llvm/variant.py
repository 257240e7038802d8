"""What the kernels now being compiled are for. `build` sets these before it imports any."""

from hogwild.engine.calls import cpu

LEVEL = cpu.level()
RULE = ""  # the only module of `engine.rules` that they need, or all
PACED = DOUBLES = True
