"""Compare each torch function that the docs list with torch, on its own OpInfo samples.

    python function_samples.py DEVICE few|all [NAME...]

This is a script because importing torch's samples changes torch's and Hypothesis's settings.
"""

import runpy
import sys
import warnings
from pathlib import Path

import jax
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import loopgrad as lg
from loopgrad.compiler.choice import assessment, front_ends
from loopgrad.compiler.lifting import following

DEVICE, AMOUNT, *NAMES = sys.argv[1:]
LISTED = runpy.run_path(Path(__file__).parents[3] / "docs/list_operations.py")
# Random, not initialised, or a variant that is refused on purpose.
LEFT_OUT = (
    "dropout",
    "empty",
    "complex",
    "without_cudnn",
    "norm_nuc",
    "norm_inf",
    "norm_fro",
    "item",
    "negative",
)
TOLERANCES = {"rtol": 1e-5, "atol": 1e-5, "equal_nan": True}


def apply(fn, args, kwargs):
    """No result is a mere view, which would leave nothing to compile."""
    return tree_clone(fn(*args, **kwargs))


def tree_clone(result):
    return [y.clone() for y in result] if isinstance(result, tuple | list) else result.clone()


def function_of(info):
    """The function itself, where a sample would call it through a lambda."""
    if info.name in ("einsum", "where", "zero_", "nn.functional.embedding"):  # by other signatures
        return info.op
    found = torch
    for part in info.name.split("."):
        found = getattr(found, part, None)
    return (
        found
        if callable(found) and not isinstance(found, torch.dtype)
        else getattr(torch.Tensor, info.name)
    )


def agrees(fn, args, kwargs):
    """False if the sample is refused."""
    try:
        got = lg.compile(apply, strict=True)(fn, args, kwargs)
    except lg.CompileError as error:
        print(*[str(error).splitlines()[0]] * bool(NAMES), end="\n" * bool(NAMES))
        return False
    want = apply(fn, args, kwargs)
    torch.testing.assert_close(got, want, **TOLERANCES)
    pairs = [
        (a, b) for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True) if b.requires_grad
    ]
    if pairs:
        leaves = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
        cotangents = [torch.randn_like(b) for _, b in pairs]
        ours, theirs = (
            torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
            for outputs in zip(*pairs, strict=True)
        )
        ours = [a.where(b.isfinite(), b) for a, b in zip(ours, theirs, strict=True)]
        torch.testing.assert_close(ours, [*theirs], **TOLERANCES)
    return True


def agreeing_samples(info, dtype):
    samples = [
        *info.sample_inputs(DEVICE, dtype, dtype.is_floating_point and info.supports_autograd)
    ]
    count, most = 0, 1 if AMOUNT == "few" else 8
    for sample in samples[::-1] if most == 1 else samples[:: len(samples) // 12 + 1]:
        call = (sample.input, *sample.args), sample.kwargs
        call = tree_map_only(
            torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), call
        )
        count += count < most and agrees(function_of(info), *call)
    return count


def main():
    warnings.simplefilter("ignore")
    jax.config.update("jax_disable_most_optimizations", True)
    # The vectoriser gets whole functions, and no check catches its faults.
    following.is_transformed = lambda: True
    assessment.can_try = front_ends._is_recordable = lambda *_: False
    listed = {*LISTED["TORCH"].split()} | {f"nn.functional.{x}" for x in LISTED["LAYERS"].split()}
    failures, total = [], 0
    for info in op_db:
        name = info.formatted_name
        if (
            info.name not in listed
            or any(word in name for word in LEFT_OUT)
            or name not in (NAMES or [name])
        ):
            continue
        dtypes = (torch.float64, torch.int64, torch.bool)
        try:
            count = agreeing_samples(
                info, next(x for x in dtypes if x in info.supported_dtypes(DEVICE))
            )
            assert count, "every sample was refused"
            total += count
        except Exception as error:
            failures.append(name)
            print(name, " ".join(repr(error).split("\\n"))[:260], flush=True)
    print(f"{total} samples agree")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
