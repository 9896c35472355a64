"""`loopgrad doctor`: check the installation, and say how to mend it."""

import os
import shutil

import jax.numpy as jnp
import torch

from loopgrad import machine
from loopgrad.interop.bridge.op import from_jax
from loopgrad.interop.runtime import disk_cache

_OFF_FOR_JAXLIB = ("false", "False", "0")  # It takes any other spelling as true.


def examine() -> bool:
    """Print versions, devices and a round trip on each. Return whether all of them work."""
    for name, version in machine.versions().items():
        print(f"{name:9} {version}")
    healthy = True
    for device in machine.devices():
        try:
            _round_trip(device)
            verdict = "values and gradients make the round trip"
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
