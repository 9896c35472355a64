"""Output sizes as expressions of torch's dynamic sizes, so that one graph serves many batches.

The function is traced with JAX's symbolic dimensions. A size that it cannot take symbolically is
fixed at its present value, and torch compiles again when that value changes.
"""

import operator
from typing import Any

import jax
import torch

from loopgrad.interop.kernels.call import Call, Results, flatten, specialise
from loopgrad.interop.kernels.kernel import Kernel
from loopgrad.interop.kernels.sketch import AnyKernel, Sketch
from loopgrad.interop.settings import Target, entered
from loopgrad.interop.specs import Spec, Specs
from loopgrad.interop.torch_internals import size_hint

# The functions in which JAX spells a symbolic dimension.
_VOCABULARY = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}


def specialise_dynamic(call: Call, inputs: Specs, target: Target) -> tuple[AnyKernel, Results]:
    """As `specialise`, for sizes that may be symbolic."""
    now = tuple(Spec(tuple(map(size_hint, shape)), dtype) for shape, dtype in inputs)
    kernel, results = specialise(call, now, target)
    sizes = {str(n): n for spec in inputs for n in spec.shape if isinstance(n, torch.SymInt)}
    variables, formulas = _most_general(kernel, inputs, sizes)
    values: dict[str, Any] = {}
    for name, size in sizes.items():
        # Each comparison makes torch guard the graph on its result.
        bool(size == (values.setdefault(variables[name], size) if name in variables else int(size)))
    if not variables:
        return kernel, results
    outputs = tuple(
        Spec(tuple(_evaluate(formula, values) for formula in shape), spec.dtype)
        for shape, spec in zip(formulas, kernel.outputs, strict=True)
    )
    return Sketch(call, (), inputs, outputs, target, kernel.width), results


def _most_general(
    kernel: Kernel, inputs: Specs, sizes: dict[str, Any]
) -> tuple[dict[str, str], list[list[str]]]:
    """Name a JAX variable for as many sizes as the function can leave open."""
    apart = {name: f"n{i}" for i, name in enumerate(sizes)}
    if sizes and (formulas := _formulas(kernel, inputs, apart)) is not None:
        return apart, formulas
    # Sizes that are equal now may have to stay equal, so they share a variable.
    best: tuple[dict[str, str], list[list[str]]] = {}, []
    for hint in dict.fromkeys(map(size_hint, sizes.values())):
        more = best[0] | {name: f"n{hint}" for name, n in sizes.items() if size_hint(n) == hint}
        if (formulas := _formulas(kernel, inputs, more)) is not None:
            best = more, formulas
    return best


def _formulas(kernel: Kernel, inputs: Specs, variables: dict[str, str]) -> list[list[str]] | None:
    """The output shapes in these variables, if they match the kernel's at the present sizes."""
    scope, abstract = jax.export.SymbolicScope(), []
    hints: dict[str, int] = {}
    for shape, dtype in inputs:
        dims = [variables.get(str(n), str(size_hint(n))) for n in shape]
        hints |= {dim: size_hint(n) for dim, n in zip(dims, shape, strict=True)}
        symbolic = jax.export.symbolic_shape(",".join(dims), scope=scope) if dims else ()
        abstract.append(Spec(tuple(symbolic), dtype).aval())
    try:
        with entered(kernel.target, kernel.width):
            outputs = jax.eval_shape(flatten(kernel.call, inputs, Results()), *abstract)
    except Exception:  # It ran on numbers, so whatever failed needs one of these sizes as one.
        return None
    formulas = [[str(dim) for dim in y.shape] for y in outputs]
    shapes = [tuple(_evaluate(formula, hints) for formula in shape) for shape in formulas]
    return formulas if shapes == [spec.shape for spec in kernel.outputs] else None


def _evaluate(formula: str, values: dict[str, Any]) -> Any:
    # JAX wrote the formula, from numbers and our own variable names.
    return eval(formula.replace("^", "**"), {"__builtins__": {}, **_VOCABULARY}, values)
