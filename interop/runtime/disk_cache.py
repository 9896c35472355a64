"""Keep compiled kernels on disk, so that a later process loads them.

JAX has one persistent cache per process. Unless the user has set it up or turned it off, it is
ours while we compile, and unset again afterwards.
"""

import contextlib
import hashlib
import json
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.stages import Compiled

from loopgrad.ops.tracing.jax_internals import (
    cache_dir,
    cache_enabled,
    cache_for_xla,
    cache_max_size,
    cache_min_seconds,
    cache_raises,
    decompress_entry,
)

FOLDER_VARIABLE = "LOOPGRAD_CACHE_DIR"

_MOST_BYTES, _MOST_RECORDS = 128 << 20, 4096
_JAX_DEFAULT_SECONDS, _JAX_DEFAULT_SIZE = 1.0, -1

_lock = threading.RLock()


def folder() -> Path:
    """Where kernels go if JAX has no cache folder of the user's."""
    chosen = os.environ.get(FOLDER_VARIABLE)
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("loopgrad")


def describe() -> str:
    """Where kernels are kept, or why they are not."""
    if theirs := _users_setting():
        return theirs
    fault = _fault_of(folder())
    return f"off, since {fault}" if fault else str(folder())


def run(compile: Callable[[], Compiled]) -> Compiled:
    """Lower and compile with the cache on, so that both steps load what they can."""
    if _users_setting() or _fault_of(folder()):
        return compile()
    with _in_use():
        try:
            with cache_raises(True):
                return compile()
        except Exception:  # If it was not the cache that raised, the second try raises too.
            _drop_damaged(folder())
        return compile()


def read_record(name: str) -> Any:
    """The plain data that was stored under a name. None if there is none, or it is damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if (path := _record(name)) is not None:
            checksum, text = json.loads(path.read_bytes())
            path.touch()
            return json.loads(text) if checksum == _checksum(name, text) else None
    return None


def write_record(name: str, data: Any) -> None:
    """Store plain data beside the kernels, and drop the records that have gone unused longest."""
    with contextlib.suppress(OSError):
        if (path := _record(name)) is not None:
            path.parent.mkdir(0o700, exist_ok=True)
            path.write_text(json.dumps([_checksum(name, text := json.dumps(data)), text]))
            if len(kept := [*path.parent.glob("*.json")]) > _MOST_RECORDS:
                for old in sorted(kept, key=os.path.getmtime)[: _MOST_RECORDS // 4]:
                    old.unlink()


def keeps_records() -> bool:
    return bool(cache_enabled.value) and not _fault_of(folder())


def _record(name: str) -> Path | None:
    return folder() / "loops" / f"{name}.json" if keeps_records() else None


def _checksum(name: str, text: str) -> str:
    return hashlib.sha256(f"{name} {text}".encode()).hexdigest()


def _users_setting() -> str | None:
    if not cache_enabled.value:
        return "off, by jax_enable_compilation_cache"
    return cache_dir.value and f"{cache_dir.value}, from jax_compilation_cache_dir"


@contextlib.contextmanager
def _in_use() -> Iterator[None]:
    with _lock, cache_dir(str(folder())), contextlib.ExitStack() as stack:
        stack.enter_context(cache_for_xla("none"))  # Its files would lie outside the bound.
        for setting, default, ours in (
            (cache_min_seconds, _JAX_DEFAULT_SECONDS, 0.0),
            (cache_max_size, _JAX_DEFAULT_SIZE, _MOST_BYTES),
        ):
            if setting.value == default and setting.name.upper() not in os.environ:
                stack.enter_context(setting(ours))
        stack.callback(reset_cache)
        reset_cache()
        yield


def _drop_damaged(path: Path) -> None:
    """JAX never replaces an entry, and stores nothing while one lacks its time of last use."""
    for entry in path.glob("*-cache"):
        try:
            entry.with_name(entry.name.removesuffix("cache") + "atime").touch()
            decompress_entry(entry.read_bytes())
        except Exception:
            with contextlib.suppress(OSError):
                entry.unlink()


def _fault_of(path: Path) -> str | None:
    """What keeps a folder from holding kernels, and the cure."""
    with contextlib.suppress(OSError):
        path.mkdir(0o700, parents=True, exist_ok=True)
    if not (path.is_dir() and os.access(path, os.W_OK)):
        return f"{path} cannot be written. Set {FOLDER_VARIABLE} to another folder."
    about = path.stat()
    if os.name == "posix" and (about.st_uid != os.geteuid() or about.st_mode & 0o022):
        fault = (
            f"other users can write to {path}, and a kernel is code that would run as you. "
            f"Use `chmod go-w` on a folder that you own, or set {FOLDER_VARIABLE} to another."
        )
        warnings.warn(f"Kernels are not cached, since {fault}", stacklevel=1)
        return fault
    return None
