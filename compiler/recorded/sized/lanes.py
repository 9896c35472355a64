"""Prove that a loop's body treats each index of a changing dimension, or *lane*, on its own.

Then the lanes can be cut into tiles and padded. The proof compares the body at two sizes: the
dimensions that differ hold the lanes, and each call has to be one that keeps them apart.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten
from loopgrad.compiler.ir.graphs import Call, Graph, Value, operands, substitute
from loopgrad.compiler.lowering.calls import is_pointwise
from loopgrad.compiler.recorded.sized.fit import Misfit

# These are told the shape of their result.
_SHAPED = frozenset(("reshape", "full", "assign", "expand", "arange", "put", "native_group_norm"))
_ANYWHERE = frozenset(("permute", "stack", "assign", "expand", "full", "overwrite", "require"))
_ALONG_FIRST_ARGUMENT = p.SELECT, p.NARROW, p.ROWS, p.UNBIND, p.CAT
_ALONG_DIM = frozenset((
    "sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp", "prod", "any",
    "all", "var", "std", "var_mean", "linalg_vector_norm", "_softmax", "_safe_softmax",
    "_log_softmax", "cumsum", "cumprod", "sort", "topk", "flip", "roll", "gather", "scatter",
    "scatter_add", "glu", "linalg_cross", "repeat_interleave",
))  # fmt: skip
_PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"))
_OF_MATRICES = frozenset((
    "tril", "triu", "linalg_inv_ex", "_linalg_solve_ex", "linalg_cholesky_ex", "_linalg_det",
    "linalg_solve_triangular", "_linalg_slogdet", "max_pool2d_with_indices", "avg_pool2d",
))  # fmt: skip
_OF_SAMPLES = frozenset(("convolution", "native_layer_norm", "native_group_norm"))


class Lane(NamedTuple):
    """Where a tensor has its lanes. Each is `width` neighbours along `axis`."""

    axis: int
    width: int


class Lanes:
    """Of one variable, which is `size` in the first of each pair, and one more in the second."""

    def __init__(self, size: Any) -> None:
        self._size = size
        self.of: dict[Value, Lane] = {}
        self.indices: set[Value] = set()  # those that pick each lane from itself
        self._used: set[Value] = set()  # in any other way

    def follow(self, graph: Graph, larger: Graph) -> None:
        """It raises `Misfit` at the first call that may mix lanes, or that takes their number."""
        if [*map(id, graph.constants.values())] != [*map(id, larger.constants.values())]:
            raise Misfit("a constant in its body changes with a size")
        self._find(graph.inputs, larger.inputs)
        for call, other in zip(graph.calls, larger.calls, strict=True):
            self._find(call.outs, other.outs)
            for pair in zip(p.graphs_in(call.op), p.graphs_in(other.op), strict=True):
                self.follow(*pair)
            if not self._keeps_apart(call, other):
                raise Misfit(f"its `{call.op.name}` works across a size that changes")
        self._used.update(graph.outputs)

    def check_indices(self, makers: dict[Value, Call]) -> None:
        """Each of `indices` has to count the lanes, since a tile counts its own from 0."""
        if not self.indices.isdisjoint(self._used) or not all(
            _counts(makers.get(x)) for x in self.indices
        ):
            raise Misfit("it indexes a dimension whose size changes")

    def _find(self, values: Sequence[Any], larger: Sequence[Any]) -> None:
        for x, y in zip(values, larger, strict=True):
            pairs = [*zip(x.shape, y.shape, strict=True)] if x else []
            found = [Lane(axis, b - a) for axis, (a, b) in enumerate(pairs) if a != b]
            if len(found) > 1 or any(x.shape[axis] != n * self._size for axis, n in found):
                raise Misfit("a shape in its body is no multiple of a size that changes")
            self.of.update(dict.fromkeys([x], found[0]) if found else {})

    def _keeps_apart(self, call: Call, other: Call) -> bool:
        op = call.op.inner if isinstance(call.op, p.OnCopies) else call.op
        given = [x for x in operands(call.args) if x in self.of]
        results = [self.of.get(y) for y in call.outs if y is not None]
        self._used.update(call.args[:1] if op.name == "index" else given)
        if isinstance(op, p.Loop | p.Custom):
            return getattr(op, "length", 0) == getattr(other.op, "length", 0)
        ours, theirs = (substitute(x.args, lambda _: None) for x in (call, other))
        if op.name in _SHAPED:
            ours, theirs = (x[: op.name == "full"] for x in (ours, theirs))
        if ours != theirs:
            return False
        if op.name == "arange":  # A tile's would start at 0.
            self.indices.update([] if call.args == other.args else call.outs)
            return True
        if not given:
            return not any(results) or op.name == "full"
        return all(results) and self._is_lanewise(op, call, given)

    def _is_lanewise(self, op: Any, call: Call, given: list[Value]) -> bool:
        name, first, axis = op.name, given[0], self.of[given[0]].axis
        if name in _ANYWHERE or is_pointwise(op):
            return True
        if op is p.RESHAPE:
            return self._before(first) == self._before(call.outs[0])
        if op is p.PUT:
            return self._fills_lanes(call)
        if op in _ALONG_FIRST_ARGUMENT or op is p.SPLIT:
            return axis != call.args[2 if op is p.SPLIT else 1]
        if not isinstance(op, Aten):
            return False
        named, is_first_alone = op.bind(call.args), given == [call.args[0]]
        if name in _ALONG_DIM:
            dims = named.get("dim", named.get("dims"))
            dims = [dims] if type(dims) is int else dims or [axis]
            is_alike = {self.of.get(x) for x in operands(call.args)} == {self.of[first]}
            return is_alike and axis not in [dim % len(first.shape) for dim in dims]
        if name in _PRODUCTS:
            left = operands(call.args)[-2]
            return left not in self.of or self.of[left].axis != len(left.shape) - 1
        if name in _OF_MATRICES:
            return all(self.of[x].axis < len(x.shape) - 2 for x in given)
        if name in _OF_SAMPLES:
            return is_first_alone and (axis == 0 or name == "native_layer_norm")
        if name == "constant_pad_nd":
            return len(named["pad"]) < 2 * (len(first.shape) - axis)
        if name in ("embedding", "index_select", "index") and call.args[0] not in self.of:
            self._used.update(given)
            return True
        if name == "index":
            own = (*call.args[1], *[None] * len(first.shape))[axis]
            self.indices.update([own] if own else [])
            self._used.update(x for x in given if x is not own)
            return True
        return name == "index_select" and is_first_alone and named["dim"] % len(first.shape) != axis

    def _before(self, x: Value) -> int:
        return math.prod(x.shape[: self.of[x].axis])

    def _fills_lanes(self, put: Call) -> bool:
        _, pieces, starts, layout = put.args
        axis, shape = self.of[put.outs[0]].axis, put.outs[0].shape
        return all(
            piece in self.of
            and box[axis] == (0, shape[axis], 1)
            and self._before(piece) == math.prod(length for _, length, _ in box[:axis])
            for piece, box in zip(pieces, layout.boxes(starts), strict=True)
        )


def _counts(call: Call | None) -> bool:
    if call is None or not isinstance(call.op, Aten) or call.op.name != "arange":
        return False
    named = call.op.bind(call.args)
    return named.get("start", 0) == 0 and named.get("step", 1) == 1
