"""`loopgrad doctor`: check the installation, and say how to mend it."""

import os
import shutil

import jax.numpy as jnp
import torch
from torch import Tensor

from loopgrad import machine
from loopgrad.compiler.compiled import compile
from loopgrad.compiler.errors import REPORT
from loopgrad.compiler.modes import mode
from loopgrad.interop.bridge.op import from_jax
from loopgrad.interop.runtime import disk_cache

_OFF_FOR_JAXLIB = ("false", "False", "0")  # It takes any other spelling as true.


def examine() -> bool:
    """Print versions and devices, and try an op and two loops on each. Return whether all work."""
    for name, version in machine.versions().items():
        print(f"{name:9} {version}")
    healthy = True
    for device in machine.devices():
        try:
            _round_trip(device)
            _compile_loops(device)
            verdict = "values and gradients make the round trip, and loops compile"
        except Exception as error:  # Whatever failed is the finding.
            healthy = False
            verdict = "FAILED\n" + "\n".join(f"  {line}" for line in str(error).splitlines())
        print(f"{device!s:9} {machine.describe(device)}: {verdict}")
    print(f"cache     {disk_cache.describe()}")
    for note in _notes():
        print(f"note      {note}")
    return healthy


def _round_trip(device: torch.device) -> None:
    x = torch.linspace(0, 1, 64, device=device, requires_grad=True)
    y = from_jax(jnp.sin)(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    if not (torch.allclose(y, x.sin(), atol=1e-5) and torch.allclose(gradient, x.cos(), atol=1e-5)):
        raise RuntimeError("JAX and torch disagree on sin(x). Reinstall both in a new environment.")


def _smooth(x: Tensor) -> Tensor:
    """A recurrence over whole tensors, which is recorded."""
    state, states = torch.zeros_like(x[0]), []
    for row in x:
        state = torch.tanh(0.5 * state + row)
        states.append(state)
    return torch.stack(states)


def _scatter(x: Tensor) -> Tensor:
    """A selection and an index from data, which are vectorised."""
    out = x.new_zeros(4)
    for row in x:
        out[int(4 * row[0]) % 4] += row[row > 0.5].sum()
    return out


def _compile_loops(device: torch.device) -> None:
    x = torch.linspace(0, 40, 64 * 128, device=device).frac().view(64, 128).requires_grad_()
    for loop in _smooth, _scatter:
        with mode("compiled"):
            ours, plain = compile(loop, strict=True)(x), loop(x)
        gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (ours, plain)]
        if not all(torch.allclose(a, b, 1e-4, 1e-4) for a, b in ((ours, plain), gradients)):
            raise RuntimeError(f"A compiled loop and the plain one disagree. {REPORT}")


def _notes() -> list[str]:
    notes = []
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        cure = (
            "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
            if torch.version.cuda
            else "This torch is a CPU build: install a CUDA build, and loopgrad's `cuda` extra."
        )
        notes.append(f"There is an NVIDIA driver, but torch sees no card. {cure}")
    setting = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "")
    if torch.cuda.is_available() and setting not in _OFF_FOR_JAXLIB:
        notes.append(
            "JAX will take most of the card's memory at once, since XLA_PYTHON_CLIENT_PREALLOCATE "
            f"is {setting!r}. Set it to 'false', or cap JAX with XLA_CLIENT_MEM_FRACTION."
        )
    return notes
