"""Pickles a function for workers together with its source, for their tracebacks and for reading a script's hooks."""

import io
import linecache
import marshal
from types import CodeType
from typing import Any

import cloudpickle


def _load_code(content: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(content)
    if lines:  # a notebook's cell has no file
        linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops its file's name
            return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
