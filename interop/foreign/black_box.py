"""One call of a NumPy function and of its VJP, as functions of flat lists of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from loopgrad.interop.foreign import differences
from loopgrad.interop.foreign.differences import Arrays
from loopgrad.interop.foreign.split import Split
from loopgrad.interop.naming import name_of

UsersVjp = Callable[..., Any] | Literal["numeric"]


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


class BlackBox:
    """`fn(*args, **kwargs)`, whose inputs are the leaves that `is_input` picks.

    User code only ever gets copies, and what it returns is copied, so it can change nothing that
    the caller or a later call reads.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        vjp: UsersVjp,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_input: Callable[[Any], bool],
    ) -> None:
        self.name = f"lg.foreign({name_of(fn)})"
        self._fn, self._vjp = fn, vjp
        self.split = Split(fn, args, kwargs, is_input)
        self.split.constants = list(map(_copied, self.split.constants))
        self._positional = len(args)
        self._results: Any = None

    def result(self, outputs: Sequence[Any]) -> Any:
        """The outputs in the containers that the function returned."""
        return self._results.unflatten(outputs)

    def check_wanted(self, inputs: Sequence[Any], wanted: Sequence[bool]) -> None:
        """Refuse gradients that could not be given, before any work is done."""
        for name, path, needs in zip(self.split.names, self.split.paths, wanted, strict=True):
            if needs and path[0].idx and callable(self._vjp):
                raise ValueError(
                    f"`{name}` needs a gradient, but `vjp` gives those of positional arguments "
                    "only. Pass it by position, or detach it."
                )
        if not callable(self._vjp):
            named = zip(self.split.names, inputs, wanted, strict=True)
            differences.check_size({name: x.shape for name, x, needs in named if needs})

    def forward(self, inputs: Arrays) -> list[np.ndarray]:
        """The outputs, in the dtypes that the function gave them."""
        args, kwargs = self._arguments(inputs)
        result = self._fn(*args, **kwargs)
        leaves, self._results = jax.tree.flatten(result)
        if not leaves:
            raise TypeError(f"{self.name} returned {result!r}. Return its result as an array.")
        return [_as_array(leaf, f"{self.name} returned") for leaf in leaves]

    def backward(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        """The gradients of the wanted inputs."""
        self.check_wanted(inputs, wanted)
        if not callable(self._vjp):
            return differences.gradients(
                self.name, self.forward, inputs, outputs, cotangents, wanted
            )
        args, kwargs = self._arguments(inputs)
        gradients = self._by_position(
            self._vjp(self.result([g.copy() for g in cotangents]), *args, **kwargs)
        )
        return [
            self._gradient(gradients, name, path, x) if needs else None
            for name, path, x, needs in zip(
                self.split.names, self.split.paths, inputs, wanted, strict=True
            )
        ]

    def _arguments(self, inputs: Arrays) -> Any:
        copies = (np.array(x, order="C") for x in inputs)
        return self.split.joined(copies, map(_copied, self.split.constants))

    def _by_position(self, gradients: Any) -> dict[int, Any]:
        """A VJP has an entry for each positional argument, or for each that holds an input."""
        entries = gradients if isinstance(gradients, tuple | list) else (gradients,)
        holders = sorted({path[1].idx for path in self.split.paths if not path[0].idx})
        if len(entries) == len(holders):
            return dict(zip(holders, entries, strict=True))
        if len(entries) != self._positional:
            raise ValueError(
                f"The `vjp` of {self.name} returned {len(entries)} gradients for "
                f"{self._positional} arguments. Return a tuple with one for each, or None for one "
                "that needs none."
            )
        return dict(enumerate(entries))

    def _gradient(
        self, gradients: dict[int, Any], name: str, path: Any, x: np.ndarray
    ) -> np.ndarray:
        said = f"For `{name}`, the `vjp` of {self.name} returned"
        try:
            entry = functools.reduce(_item, path[2:], gradients[path[1].idx])
        except (LookupError, TypeError, AttributeError):
            raise ValueError(f"{said} no entry. Nest the gradients as the argument is.") from None
        if entry is None:
            raise ValueError(f"{said} None, but it needs a gradient. Return one, or detach it.")
        gradient = _as_array(entry, said)
        if gradient.shape != x.shape:
            raise ValueError(
                f"{said} shape {gradient.shape}, but the argument has shape {x.shape}. Return a "
                "gradient of the argument's shape, summed over any axes that were broadcast."
            )
        return gradient


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _item(container: Any, key: Any) -> Any:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return getattr(container, key.name)
    return container[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]


def _as_array(value: Any, said: str) -> np.ndarray:
    if np.ma.is_masked(value):
        raise TypeError(f"{said} an array with masked entries. Give them values with .filled().")
    array = np.array(value, order="C")
    if array.dtype.kind == "c":
        raise TypeError(f"{said} complex values. Return their real and imaginary parts.")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{said} a {type(value).__name__}. Return NumPy arrays or numbers.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
