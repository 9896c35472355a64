"""What the passes need to know of an ATen op, read from its schema and its tags."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from loopgrad.compiler.ir.graphs import Op
from loopgrad.interop.torch_internals import schema_of

# These share memory, or update their statistics, though their schemas do not say so.
_VIEWS = frozenset(("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"))
_BATCH_NORMS = frozenset(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"))
_FILLS = frozenset(("masked_fill", "index_fill", "scatter", "constant_pad_nd", "copysign"))
_CHECKS = ("_assert", "_linalg_check_errors")


@dataclass(frozen=True, eq=False)
class Aten(Op):
    """One overload, with the arguments that a call has given. `name` has no trailing underscore."""

    overload: Any = None
    parameters: tuple[str, ...] = ()  # the name of each argument
    writes: tuple[int, ...] = ()  # the arguments that it changes
    is_view: bool = False
    is_pointwise: bool = False
    is_random: bool = False
    has_dynamic_shape: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload.__name__.partition('.')[2]}"

    def split(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every argument, with those apart that the schema takes only by keyword."""
        named = self.bind(args)
        declared = schema_of(self.overload).arguments
        keywords = {x.name: named.pop(x.name) for x in declared if x.kwarg_only and not x.is_out}
        return tuple(named.values()), keywords

    def bind(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Every argument by its name, in the schema's order and with its defaults."""
        given = dict(zip(self.parameters, args, strict=True))
        declared = (x for x in schema_of(self.overload).arguments if not x.is_out)
        return {x.name: given.get(x.name, x.default_value) for x in declared}


@functools.cache
def aten(overload: Any, positional: int, keywords: tuple[str, ...] = ()) -> Aten:
    schema, tags = schema_of(overload), overload.tags
    declared = {x.name: x for x in schema.arguments}
    parameters = *[*declared][:positional], *keywords
    name = overload.overloadpacket.__name__
    name = name.strip("_").removeprefix("i") if name.endswith("__") else name.removesuffix("_")
    aliases = [declared[parameter].alias_info for parameter in parameters]
    writes = tuple(i for i, alias in enumerate(aliases) if alias is not None and alias.is_write)
    shares = any(alias is not None and not alias.is_write for alias in aliases)
    is_pointwise = torch.Tag.pointwise in tags
    kinds = [str(declared[parameter].type) for parameter in parameters]
    numbers = [i for i, kind in enumerate(kinds) if "Tensor" in kind or "number" in kind]
    is_random = torch.Tag.nondeterministic_seeded in tags
    is_foreign = overload.namespace != "aten"

    def run(*args: Any) -> Any:
        return overload(*args[:positional], **dict(zip(keywords, args[positional:], strict=True)))

    return Aten(
        name=f"{overload.namespace}.{name}" if is_foreign else name,
        run=run if keywords else overload,
        numbers=tuple(numbers) if is_pointwise or name in _FILLS else (),
        is_ordered=is_random or is_foreign or name.startswith(_CHECKS),
        overload=overload,
        parameters=parameters,
        writes=(3, 4) if name in _BATCH_NORMS else writes,
        is_view=shares or name in _VIEWS or torch.Tag.inplace_view in tags,
        is_pointwise=is_pointwise,
        is_random=is_random,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in tags or is_foreign,
    )


def written(op: Aten, args: tuple[Any, ...]) -> tuple[int, ...]:
    """The arguments that this call changes."""
    if op.name in _BATCH_NORMS and not args[5]:  # It is not training.
        return ()
    return tuple(i for i in op.writes if args[i] is not None)


def of(overload: Any, positional: int) -> Aten:
    """An op for a pass to emit."""
    return aten(overload, positional, ())


def flat_results(result: Any) -> list[Any]:
    if not isinstance(result, tuple | list):
        return [] if result is None else [result]
    return [x for part in result for x in (part if isinstance(part, list) else (part,))]
