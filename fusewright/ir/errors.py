"""The one error that users see, and how it finds their line."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CASES = _PACKAGE + "conformance" + os.sep


@dataclass(frozen=True)
class Origin:
    """A line of the user's program."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"

    def describe(self) -> str:
        text = linecache.getline(self.path, self.line).strip()
        return f"  at {self.path}:{self.line}" + (f"\n    {text}" if text else "")


_ATTRIBUTED: ContextVar[Origin | None] = ContextVar("_ATTRIBUTED", default=None)


@contextlib.contextmanager
def attributed_to(origin: Origin | None) -> Iterator[None]:
    """Within this, `user_origin` is that line. A gradient belongs to the line of its value."""
    token = _ATTRIBUTED.set(origin)
    try:
        yield
    finally:
        _ATTRIBUTED.reset(token)


def user_origin() -> Origin | None:
    """The innermost line on the stack that is neither ours nor PyTorch's."""
    if origin := _ATTRIBUTED.get():
        return origin
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        ours = path.startswith(_PACKAGE) and not path.startswith(_CASES)
        library = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "contextlib")
        if not ours and not library:
            return Origin(path, frame.f_lineno)
        frame = frame.f_back
    return None


class FusewrightError(Exception):
    """Something the user can fix. The message names the fix, and their line follows it."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.origin = origin or user_origin()

    def __str__(self) -> str:
        return self.message if self.origin is None else f"{self.message}\n{self.origin.describe()}"
