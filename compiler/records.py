"""Keep what has been found out about a loop, so that a later process need not find it again.

A record is plain data, and never a program. Each process makes its programs from the code as it is
then, so a record can only spare it work on a program that has come out the same.
"""

import functools
import hashlib
import sys
from pathlib import Path
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import jax
import numpy as np
import torch

from loopgrad.interop.runtime import disk_cache


class Record:
    """Keys that differ in any part, or that come from other versions, have different records."""

    def __init__(self, *key: Any) -> None:
        # In deterministic mode, what runs must not depend on what has run before.
        is_on = not torch.are_deterministic_algorithms_enabled() and disk_cache.keeps_records()
        self._name = digest((_versions(), key)) if is_on else None

    def load(self) -> Any:
        """None if nothing has been saved."""
        return self._name and disk_cache.read_record(self._name)

    def save(self, data: Any) -> None:
        if self._name:
            disk_cache.write_record(self._name, data)


def digest(key: Any) -> str:
    """The same in each process, unless the key holds an object that is known by its address."""
    total, pending = hashlib.sha256(), [key]
    while pending:
        part = pending.pop()
        if type(part) is CodeType:
            names = part.co_qualname, part.co_names, part.co_varnames, part.co_freevars
            counts = part.co_argcount, part.co_kwonlyargcount, part.co_flags
            part = part.co_code, part.co_exceptiontable, part.co_consts, names, counts
        elif type(part) is frozenset:
            part = sorted(map(digest, part))
        if isinstance(part, tuple | list):
            pending += part
            part = f"{len(part)} items of {type(part)}"
        elif isinstance(part, ModuleType):
            part = f"module {part.__name__}"
        elif isinstance(part, BuiltinFunctionType):  # The guards walk the object of a method too.
            part = f"{part.__module__} {part.__qualname__}"
        elif type(part) is dict:
            part = " ".join(sorted(map(digest, part.items())))
        data = part if type(part) is bytes else ascii(part).encode()
        total.update(f"{type(part)} {len(data)} ".encode() + data)
    return total.hexdigest()


@functools.cache
def _versions() -> str:
    """Our own source counts too, since a checkout changes without a new version."""
    package = Path(__file__).parents[1]
    folders = (package / name for name in ("compiler", "interop", "ops"))
    source = [file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py"))]
    return digest([sys.version, str(torch.__version__), jax.__version__, np.__version__, source])
