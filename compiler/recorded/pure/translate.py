"""Turn each logged call into calls that read values and give new ones."""

from collections.abc import Hashable
from typing import Any, NoReturn

import torch

from loopgrad.compiler.errors import refusal
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten, of, written
from loopgrad.compiler.ir.graphs import (
    Call,
    Graph,
    Op,
    Value,
    contents,
    fingerprint,
    operands,
    substitute,
)
from loopgrad.compiler.ir.views import views_of
from loopgrad.compiler.recorded.pure import draws
from loopgrad.compiler.recorded.pure.masks import without_masks
from loopgrad.compiler.recorded.pure.memory import Alias, Memory
from loopgrad.compiler.recorded.record.log import Applied, Log
from loopgrad.interop.specs import dense_strides

_FILLED = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
_FILLED_WITH = {
    "full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "fill": "value",
    "scalar_tensor": "s", "copy": "src",
}  # fmt: skip
_FEW_PIECES = 8
_CLONE = of(torch.ops.aten.clone.default, 1)
_IN_FUNCTION = "a custom autograd.Function writes to a tensor that it has not made"
_SHARED = "this writes to a tensor that a custom autograd.Function has passed through"


class Translator:
    """One for the function, and one more for each use of an `autograd.Function`."""

    def __init__(self, log: Log, has_gradients: bool, outer: "Translator | None" = None) -> None:
        self._log, self._has_gradients, self._outer = log, has_gradients, outer
        self.graph = Graph([], [], [])
        self.memory = Memory(self.graph)
        self._nodes: dict[Value, Alias] = {}
        self._borrowed: list[Value] = []  # the log's values that this Function takes
        self._constants: dict[Hashable, Value] = {}
        self._customs: dict[Hashable, p.Custom] = {}
        self._fixed: set[Value] = set()  # those that are the same in every call
        self._looked_at = 0  # the number of calls that `_fixed` accounts for

    def node(self, value: Value) -> Alias:
        if value not in self._nodes:
            if value in self._log.constants and not (self._outer and value in self._outer._nodes):
                self._define(value, self._constant(value))
            else:
                self._borrow(value)
        return self._nodes[value]

    def _borrow(self, value: Value) -> int:
        """The position of an input."""
        if value not in self._nodes:
            self.graph.inputs.append(given := Value(value.meta))
            self._borrowed.append(value)
            self._define(value, given).store.frozen = _IN_FUNCTION if self._outer else None
        return self._borrowed.index(value) if self._outer else len(self._borrowed) - 1

    def defined(self) -> list[Value]:
        """The log's values so far, in the order of their making."""
        return [*self._nodes]

    def read(self, value: Value) -> Value:
        return self.memory.read(self.node(value))

    def translate(self, calls: list[Call]) -> None:
        for call in calls:
            op, self.memory.site = call.op, call.site
            grad = call.grad or not self._has_gradients
            if isinstance(op, Applied):
                self._function(op, call)
            elif isinstance(op, Aten) and op.is_view:
                self._view(op, call, grad)
            elif isinstance(op, Aten):
                self._aten(op, call, grad)
            elif op not in p.EXPECTATIONS or not self._is_fixed(self.read(call.args[0])):
                self._plain(op, call, (), grad or op in p.EXPECTATIONS)

    def _refuse(self, cause: str) -> NoReturn:
        raise refusal(cause, self.memory.site, "Clone the tensor first.")

    def _define(self, value: Value, held: Value) -> Alias:
        node = self._nodes[value] = self.memory.whole(held)
        node.store.is_live = value in self._log.live
        return node

    def _constant(self, value: Value) -> Value:
        tensor = self._log.constants[value]
        if tensor.numel() == 1:
            return self.memory.emit(p.FULL, (tensor.item(), value.meta), value.meta)
        held = self._constants.setdefault((value.meta, contents(tensor)), value)
        self.graph.constants.setdefault(held, tensor)
        return self.memory.emit(_CLONE, (held,), value.meta)

    def _is_fixed(self, value: Value) -> bool:
        if self._log.is_probe:
            return False
        self._fixed.update(self.graph.constants)
        for call in self.graph.calls[self._looked_at :]:
            if not call.op.is_ordered and self._fixed.issuperset(operands(call.args)):
                self._fixed.update(call.outs)
        self._looked_at = len(self.graph.calls)
        return value in self._fixed

    def _view(self, op: Aten, call: Call, grad: bool) -> None:
        source = call.args[0]
        parent = self.node(source)
        if op.name == "as_strided":
            is_dense = self._log.strides[source] == dense_strides(source.shape)
            _, shape, strides, offset = op.bind(call.args).values()
            last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + (
                offset or 0
            )
            is_whole = parent.parent is None and source not in self._log.inputs
            if not is_dense or last >= source.size or not (offset is None or is_whole):
                self._refuse("`as_strided` reads the memory around a view")
        if not grad:
            parent = self.memory.view(parent, p.DETACH, (), parent.meta)
        for out, view in zip(call.outs, views_of(op, call.args, call.outs), strict=True):
            node = parent
            if view is not None:
                node = self.memory.view(parent, view[0], substitute(view[1], self.read), out.meta)
            self._nodes[out] = node
            # One of many pieces is cut where it is used, which is likely to be in a loop.
            if len(call.outs) <= _FEW_PIECES and parent.version == parent.store.version:
                self.memory.read(node)

    def _aten(self, op: Aten, call: Call, grad: bool) -> None:
        targets = written(op, call.args)
        if op.name == "native_dropout" and call.args[2] is not False:
            source = self.read(call.args[0])
            results = draws.as_dropout(op, call, source, self._log, self.memory, grad)
            for out, drawn in zip(call.outs, results, strict=True):
                self._define(out, drawn)
            return None
        if op.name in _FILLED or op.name in _FILLED_WITH or op.is_random:
            result = call.args[targets[0]] if targets else call.outs[0]
            if (value := self._made(op, call, result)) is not None:
                if not grad and op.name in ("copy", "fill"):
                    value = self.memory.emit(p.DETACH, (value,), value.meta)
                if targets:
                    self._write(result, value, call, grad)
                else:
                    self._define(result, value)
                return None
        if op.name in ("stack", "cat") and not targets:
            parts, meta = call.args[0], call.outs[0].meta
            if all(
                x.meta.dtype == meta.dtype and len(x.shape) == len(parts[0].shape) for x in parts
            ):
                args = parts, op.bind(call.args)["dim"] % len(meta.shape)
                joined = Call(op, args, call.outs)
                return self._plain(p.STACK if op.name == "stack" else p.CAT, joined, (), grad)
        return self._plain(p.on_copies(op, targets) if targets else op, call, targets, grad)

    def _made(self, op: Aten, call: Call, result: Value) -> Value | None:
        """The result of an op that does not read the tensor that it fills or imitates."""
        if op.is_random:
            return draws.as_draw(op, call.args, result, self._log, self.read, self.memory)
        filler = (
            _FILLED[op.name] if op.name in _FILLED else op.bind(call.args)[_FILLED_WITH[op.name]]
        )
        if type(filler) is not Value:
            return self.memory.emit(p.FULL, (filler, result.meta), result.meta)
        value = self.read(filler)
        is_same = value.meta == result.meta
        return value if is_same else self.memory.emit(p.ASSIGN, (value, result.meta), result.meta)

    def _plain(self, op: Op, call: Call, targets: tuple[int, ...], grad: bool) -> None:
        results = *call.outs, *[call.args[i] for i in targets]
        outs = tuple(y and Value(y.meta) for y in results)
        args = substitute(call.args, self.read)
        self.graph.calls.append(Call(op, args, outs, self.memory.site, grad))
        for i, (result, out) in enumerate(zip(results, outs, strict=True)):
            if i >= len(call.outs):  # Running statistics get no gradient.
                is_norm = op.name.endswith("batch_norm")
                self._write(result, out, call, grad and not is_norm)
            elif result is not None:
                self._define(result, out)

    def _write(self, target: Value, value: Value, call: Call, grad: bool) -> None:
        node = self.node(target)
        if node.store.frozen:
            self._refuse(node.store.frozen)
        if self._has_gradients and grad and not self._log.live.isdisjoint(operands(call.args)):
            if any(x.op is p.DETACH for x in node.lineage()):
                self._refuse("a value with a gradient is written through `detach`")
            node.store.is_live = True
        elif not grad and node.store.is_live:
            value = self.memory.emit(p.OVERWRITE, (self.memory.read(node), value), value.meta)
        self.memory.write(node, value)

    def _function(self, op: Applied, call: Call) -> None:
        inner = Translator(self._log, False, self)
        positions = [inner._borrow(x) for x in call.args]
        inner.translate(op.forward)
        results, kept = ([*map(inner.read, x)] for x in (op.results, op.context.values))
        split = len(inner.graph.calls)
        cotangents = [Value(g.meta) for g in op.cotangents]
        for logged, cotangent in zip(op.cotangents, cotangents, strict=True):
            inner._define(logged, cotangent)
        inner.translate(op.backward)
        gradients: list[Any] = [None] * len(call.args)
        for position, g in zip(positions, op.gradients, strict=True):
            if g is not None:
                total, g = gradients[position], inner.read(g)
                add = of(torch.ops.aten.add.Tensor, 2)
                gradients[position] = inner.memory.emit(add, (total, g), g.meta) if total else g
        inputs, calls, constants = inner.graph.inputs, inner.graph.calls, inner.graph.constants
        gradients = (gradients + [None] * len(inputs))[: len(inputs)]
        backward = without_masks(Graph([], calls[split:], gradients, constants))
        made = {*cotangents, *constants, None, *[y for c in backward.calls for y in c.outs]}
        used = *[x for c in backward.calls for x in operands(c.args)], *gradients
        saved = [x for x in dict.fromkeys(used) if x not in made]
        backward.inputs = saved + cotangents
        forward = without_masks(Graph(inputs, calls[:split], results + saved + kept, constants))
        custom = p.Custom(
            name=op.name,
            is_ordered=any(c.op.is_ordered for c in forward.calls),
            forward=forward,
            backward=backward,
            differentiable=op.differentiable,
            context=op.context,
            positions=tuple(positions),
        )
        key = (
            op.context.key,
            custom.positions,
            op.differentiable,
            fingerprint(forward),
            fingerprint(backward),
        )
        applied = Call(op, tuple(inner._borrowed), call.outs)
        self._plain(self._customs.setdefault(key, custom), applied, (), True)
        stores = {inner.node(x).store: self.node(x).store for x in inner._borrowed}
        for result, out in zip(op.results, call.outs, strict=True):
            store = self.node(out).store
            if (other := stores.setdefault(inner.node(result).store, store)) is not store:
                store.frozen = other.frozen = _SHARED
