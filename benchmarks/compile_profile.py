"""Where the CPU time of a first start's compiling goes. Part of `make bench`."""

import functools
import gc
import importlib
import time

from common import duration, print_table

from hogwild.engine import compiler
from hogwild.engine.compiler import forks, process


def stages(module: str) -> list[str]:
    """Compiles a unit's parts one after another, and returns the time outside LLVM's back end and the time in it."""
    from hogwild.engine.compiler import build

    in_llvm, optimised_object = [], build._optimised_object

    def timed(*args):
        began = time.process_time()
        code = optimised_object(*args)
        in_llvm.append(time.process_time() - began)
        return code

    build._optimised_object, build.side_by_side = timed, lambda jobs: [job() for job in jobs]
    began = time.process_time()
    build.object_code(vars(importlib.import_module(f"hogwild.engine.kernels.{module}")))
    return [module, duration(time.process_time() - began - sum(in_llvm)), duration(sum(in_llvm))]


def in_a_fork(module: str) -> list[str]:
    if module == "push":
        compiler.RULE, compiler.DOUBLES = "adam", False
    return forks.side_by_side([list, functools.partial(stages, module)])[1]


if __name__ == "__main__":
    gc.disable()
    began = time.process_time()
    process.prepare_numba()
    start = ["loading numba", duration(time.process_time() - began), ""]
    modules = "bases", "fingerprints", "push_copy", "reading", "push"
    print_table(["unit", "numba", "LLVM"], [start, *map(in_a_fork, modules)])
