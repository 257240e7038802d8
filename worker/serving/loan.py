"""What `with reader.model()` and `async with reader.model()` do.

The block is not in inference mode. That belongs to a thread, and would outlast a `yield` or an `await` in the block.
"""

import asyncio
import contextlib
from typing import Any

from torch import nn

from hogwild.worker.serving.gate import Gate


class Loan:
    def __init__(self, module: nn.Module, gate: Gate) -> None:
        self._module, self._gate, self._calls = module, gate, list[contextlib.AbstractContextManager[None]]()

    def __enter__(self) -> Any:
        (call := self._gate.calling()).__enter__()
        self._calls.append(call)
        return self._module

    def __exit__(self, *_: object) -> None:
        self._calls.pop().__exit__(None, None, None)

    async def __aenter__(self) -> Any:
        while self._gate.is_closed:  # the other coroutines of this thread must run, to end their blocks
            await asyncio.sleep(0.001)
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
