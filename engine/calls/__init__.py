"""How the rest of hogwild calls the kernels: their arguments, their constants and their machine code.

Each name here, and most modules, stand for the module of `engine.kernels` with the same name. A kernel is compiled or
loaded when it is first used. Nothing here imports numba, which would double the time that a server takes to start.
"""

from hogwild.engine.calls.loader import lazy_module

admission = lazy_module("admission")
clipping = lazy_module("clipping")
copies = lazy_module("copies")
fingerprints = lazy_module("fingerprints")
push_copy = lazy_module("push_copy")
reading = lazy_module("reading")
table_init = lazy_module("table_init")
