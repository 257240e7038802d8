"""An atomic operation must keep a later plain load behind it. This reads the code that an ARM machine would run."""

import re

import llvmlite.binding as llvm
import numba
import pytest

from hogwild.engine.calls import atomics, cpu
from hogwild.engine.compiler import intrinsics

TRIPLE = "aarch64-unknown-linux-gnu"


def arm_instructions(source, function):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, module = llvm.Target.from_triple(TRIPLE).create_target_machine(opt=3), llvm.parse_assembly(source)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    body = machine.emit_assembly(module).partition(f"\n{function}:")[2].partition(".Lfunc_end")[0]
    return " ".join(re.findall(r"^\t(stlxr|dmb\tish|ldr)\b", body, re.MULTILINE)).replace("\t", "_")


@pytest.mark.parametrize("is_for_arm", [True, False])
@pytest.mark.parametrize("name", ["fetch_add", "atomic_swap"])
def test_in_a_kernel(monkeypatch, name, is_for_arm):
    monkeypatch.setattr(cpu, "ATOMICS_ARE_FENCES", not is_for_arm)
    atomic, pointer = getattr(intrinsics, name), intrinsics.pointer

    @numba.cfunc("int64(int64, int64)")
    def handshake(own, other):
        atomic(own, 1)
        return pointer(0, other)[0]

    found = arm_instructions(handshake.inspect_llvm(), handshake.native_name.removeprefix("cfunc."))
    assert found == ("stlxr dmb_ish ldr" if is_for_arm else "stlxr ldr")


@pytest.mark.parametrize("name", ["fetch_add", "compare_and_swap"])
def test_in_python(monkeypatch, name):
    monkeypatch.setattr(cpu, "ATOMICS_ARE_FENCES", False)
    assert set(arm_instructions(atomics.source(), name).split()[1:]) == {"dmb_ish"}
