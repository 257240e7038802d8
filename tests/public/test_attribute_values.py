"""The values of a script's attributes that a bookmark keeps."""

import dataclasses
import io
import os

import pytest
import torch
from torch import nn

from hogwild._frameworks.attribute_values import UnkeptError, decode, encode

MODULES = {"head": nn.Linear(1, 1)}


@dataclasses.dataclass
class Stage:
    scales: dict


def restored(value):
    torch.save(encode(value, MODULES), file := io.BytesIO())
    return decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True), MODULES)


def test_values_come_back_equal():
    functions = nn.functional.l1_loss, nn.functional.gelu, restored
    value = [None, ("list", []), {1: {2.5}}, Stage({"a": 1}), MODULES["head"], *functions]
    assert restored(value) == value


def test_so_does_a_loss_with_its_weights():
    loss, given = nn.CrossEntropyLoss(torch.tensor([1.0, 3]), label_smoothing=0.1), (torch.eye(2), torch.tensor([1, 1]))
    assert restored(loss)(*given) == loss(*given)


@pytest.mark.parametrize("value", [nn.Linear(1, 1), lambda: 0, torch.zeros(1000), os.getpid, torch.Generator()])
def test_others_are_refused(value):
    with pytest.raises(UnkeptError):
        encode(value, MODULES)


@pytest.mark.parametrize("encoded", [("name", "os:getpid"), ("object", ("pathlib:PurePath", ("dict", []))), ("x", 1)])
def test_a_bookmark_cannot_name_other_code(encoded):
    with pytest.raises(UnkeptError):
        decode(encoded, MODULES)
