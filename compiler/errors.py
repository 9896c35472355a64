"""How the compiler points at the user's code. This module imports no torch."""

import itertools
import linecache
from types import CodeType
from typing import NamedTuple


class Site(NamedTuple):
    """One instruction of the user's code."""

    code: CodeType
    offset: int

    @property
    def line(self) -> int:
        positions = itertools.islice(self.code.co_positions(), self.offset // 2, None)
        return next(positions)[0] or self.code.co_firstlineno

    @property
    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()

    def __str__(self) -> str:
        where = f'  File "{self.code.co_filename}", line {self.line}, in {self.code.co_name}'
        return f"{where}\n    {self.text}"


class CompileError(Exception):
    """`loopgrad.compile` cannot keep the meaning of the Python function. Nothing was changed."""


def refusal(cause: str, site: Site | None, cure: str) -> CompileError:
    """The error that shows the cause, the user's line and the cure."""
    return CompileError("\n".join(str(part) for part in (cause, site, cure) if part is not None))
