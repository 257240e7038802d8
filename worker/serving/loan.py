"""What `with reader.model()` and `async with reader.model()` do."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hogwild.worker.serving.gate import Gate


class _InferenceMode(threading.local):
    """torch's must be left in the order that it was entered, and in the same thread. Coroutines keep to neither."""

    def __init__(self) -> None:
        self.blocks, self.mode = list[object](), contextlib.ExitStack()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        (blocks := self.blocks).append(own := object())
        if not torch.is_inference_mode_enabled():
            self.mode.enter_context(torch.inference_mode())
        try:
            yield
        finally:
            blocks.remove(own)
            if not self.blocks:
                self.mode.close()


_inference_mode = _InferenceMode()


class Loan:
    def __init__(self, module: nn.Module, gate: Gate) -> None:
        self._module, self._gate, self._entered = module, gate, list[contextlib.ExitStack]()

    def __enter__(self) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._gate.calling())
            stack.enter_context(_inference_mode.entered())
            self._entered.append(stack.pop_all())
        return self._module

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    async def __aenter__(self) -> Any:
        while self._gate.is_closed:  # the other coroutines of this thread must run, to end their blocks
            await asyncio.sleep(0.001)
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
