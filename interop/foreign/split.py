"""Split a call's arguments into the arrays that foreign code is differentiated by, and the rest."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from loopgrad.interop.naming import leaf_names


class Split:
    """It keeps the constants, and none of the inputs, which a graph must be able to free."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_input: Callable[[Any], bool],
    ) -> None:
        located, self._tree = jax.tree.flatten_with_path((args, kwargs))
        names = leaf_names(fn, args, kwargs)
        self._slots = [i for i, (_, leaf) in enumerate(located) if is_input(leaf)]
        self.names = [names[i] for i in self._slots]
        self.paths = [located[i][0] for i in self._slots]
        self.constants = [None if is_input(leaf) else leaf for _, leaf in located]

    def inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        leaves = jax.tree.leaves((args, kwargs))
        return [leaves[i] for i in self._slots]

    def joined(self, inputs: Iterable[Any], constants: Iterable[Any]) -> tuple[Any, Any]:
        """The args and kwargs again, from other inputs, and from `constants` or their copies."""
        leaves = list(constants)
        for slot, x in zip(self._slots, inputs, strict=True):
            leaves[slot] = x
        return jax.tree.unflatten(self._tree, leaves)
