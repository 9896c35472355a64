"""Compare each supported torch function with torch, on its own OpInfo samples.

    python torch_samples.py DEVICE few|all [NAME...]

This is a script because importing torch's samples changes torch's and Hypothesis's settings.
"""

import sys
import warnings

import jax
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import loopgrad as lg
from loopgrad.compiler.elements.admission import allowed
from loopgrad.compiler.elements.library.dispatch import ALIASES
from loopgrad.compiler.elements.library.torch_calls import HANDLERS

DEVICE, AMOUNT, *NAMES = sys.argv[1:]

# Random, not initialised, or a variant that is refused on purpose.
LEFT_OUT = ("dropout", "empty", "complex", "without_cudnn", "norm_nuc", "inter-area")


def handler_name(info):
    name = info.name.removeprefix("nn.functional.").replace("linalg.", "linalg_")
    return ALIASES.get(name, name.replace("logsigmoid", "log_sigmoid"))


def apply_to_each(fn, calls):
    return [fn(*args, **kwargs) for args, kwargs in calls]


def as_leaf(x):
    return x.detach().requires_grad_(x.requires_grad)


def supported_calls(info, dtype):
    samples = info.sample_inputs(DEVICE, dtype, dtype.is_floating_point)
    calls = [tree_map_only(torch.Tensor, as_leaf, ((s.input, *s.args), s.kwargs)) for s in samples]
    calls = calls[:: -(-len(calls) // (3 if AMOUNT == "few" else 120)) or 1]
    for call in calls:
        call[1].pop("return_indices", None)
        try:
            lg.compile(apply_to_each, strict=True).plan((info.op, [call]), {})
        except lg.CompileError:
            continue
        yield call


def compare(info, dtype):
    calls = list(supported_calls(info, dtype))
    for start in range(0, len(calls), 8):
        chunk = calls[start : start + 8]
        got, want = (
            f(info.op, chunk) for f in (lg.compile(apply_to_each, strict=True), apply_to_each)
        )
        tol = dict.fromkeys(("rtol", "atol"), 1e-4 if dtype is torch.float32 else 1e-6)
        torch.testing.assert_close(got, want, equal_nan=True, **tol)
        pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
        pairs = [(a, b) for a, b in pairs if isinstance(b, torch.Tensor) and b.requires_grad]
        if pairs and info.supports_autograd:
            assert all(a.requires_grad for a, _ in pairs)
            leaves = [x for x in tree_leaves(chunk) if getattr(x, "requires_grad", False)]
            cotangents = [torch.randn_like(b) for _, b in pairs]
            ours, theirs = (
                torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
                for outputs in zip(*pairs, strict=True)
            )
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tol)
    return len(calls)


def main():
    warnings.simplefilter("ignore")
    allowed._TORCH_MODULES += ("torch.testing",)  # Its samples call methods through lambdas.
    failures, total = [], 0
    for info in op_db:
        name = info.formatted_name
        if handler_name(info) not in HANDLERS or any(word in name for word in LEFT_OUT):
            continue
        if NAMES and name not in NAMES:
            continue
        dtypes = (torch.float64, torch.int64, torch.bool, torch.float32)
        dtypes = [dtype for dtype in dtypes if dtype in info.supported_dtypes(DEVICE)]
        for dtype in dtypes[: 1 if AMOUNT == "few" else 3]:
            try:
                count = compare(info, dtype)
                assert count or dtype is not dtypes[0], "every sample was refused"
                total += count
            except Exception as error:
                failures.append(name)
                print(name, dtype, repr(error)[:400], flush=True)
        jax.clear_caches()
    print(f"{total} samples agree")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
