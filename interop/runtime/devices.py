"""Start JAX's runtime, and find its name for a torch device."""

import functools
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import torch

from loopgrad.ops.tracing.jax_internals import runtime_has_started

_VISIBLE = "jax_cuda_visible_devices"

_failures: list[str] = []  # of a back end, when the runtime started


def start(device: torch.device) -> None:
    """Start the runtime for a first call on this device, unless the program has started it.

    JAX starts all its back ends at once, opens every GPU, and raises if any back end is broken.
    """
    if runtime_has_started():
        return
    if (cards := _cards_of_rank(device)) and jax.config.read(_VISIBLE) == "all":
        jax.config.update(_VISIBLE, ",".join(map(str, sorted(cards))))
    try:
        # The last GPU to be opened stays the current one of the thread that opens it.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(jax.local_devices).result()
    except RuntimeError as error:
        _failures.append(str(error))
        # The back ends that came before the broken one stay usable.
        if device.type == "cpu" and runtime_has_started():
            # A warning would be lost in a compiled loop's first call, which is checked in silence.
            logging.getLogger("loopgrad").warning("JAX will use the CPU only. %s", error)


def _cards_of_rank(device: torch.device) -> set[int]:
    """The GPUs of this process, if it is one of so many ranks that each can have just one."""
    ranks, count = os.environ.get("LOCAL_WORLD_SIZE", ""), torch.cuda.device_count()
    if not ranks.isdecimal() or count < 2 or 2 * int(ranks) <= count:
        return set()
    if device.type == "cuda":
        return {device.index}
    cards = {int(os.environ.get("LOCAL_RANK", 0)) % count}
    return cards | {torch.cuda.current_device()} if torch.cuda.is_initialized() else cards


@functools.cache
def jax_device(device: torch.device) -> Any:
    """JAX's name for a torch device. A tensor is never moved to where JAX happens to run."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"The tensors are on '{device}', but loopgrad runs on 'cpu' and 'cuda' only. "
            "Move them with .cpu() or .cuda()."
        )
    start(device)
    try:
        cards = jax.local_devices(backend=device.type)
    except RuntimeError as error:
        raise RuntimeError(_no_backend(device, next(iter(_failures), str(error)))) from None
    for candidate in cards:
        if device.type == "cpu" or candidate.local_hardware_id == device.index:
            return candidate
    raise RuntimeError(
        f"The tensors are on '{device}', but JAX has opened only {cards} in this process. Before "
        f"the first op, list the cards that it uses: jax.config.update({_VISIBLE!r}, '0,1')."
    )


def _no_backend(device: torch.device, cause: str) -> str:
    cure = f"If JAX_PLATFORMS is set, add '{device.type}' to it."
    if device.type == "cuda":
        major = (torch.version.cuda or "13").split(".")[0]
        cure = (
            f'Install the JAX build that matches torch\'s CUDA: pip install "jax[cuda{major}]". '
            f"If it is installed, look for a cuDNN clash with `pip check`. {cure}"
        )
    return f"The tensors are on '{device}', but JAX cannot use that device. {cause}\n{cure}"
