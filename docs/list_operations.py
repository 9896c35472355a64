"""Write `operations.md` from the compiler's tables of handlers and rules."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from loopgrad.compiler.elements.control import substitutes
from loopgrad.compiler.elements.library import numpy_calls, torch_calls
from loopgrad.compiler.elements.library.dispatch import ALIASES
from loopgrad.compiler.elements.library.handlers import Handlers
from loopgrad.compiler.lowering.rules import RULES
from loopgrad.compiler.vectorised.library import padded, placed, pools
from loopgrad.compiler.vectorised.values.ragged import PADDINGS

PAGE = Path(__file__).with_name("operations.md")

_HEAD = """\
# Operations in a compiled loop

<!-- Written by docs/list_operations.py. -->

[`lg.compile`](compile.md) has [three ways](compile.md#three-ways) to compile, each with its list.
The first sections are the tracer's. Then come [the recorder's](#in-a-recorded-loop) and
[the vectoriser's](#in-a-vectorised-loop).

The tracer takes these with their gradients, along with Python's operators, indexing, `abs`, `sum`,
`max`, `min`, `float` and `int`. Elementwise arithmetic also has its in-place forms, such as `add_`.
A layer works if its `forward` calls only these, as `nn.Linear`, `nn.Conv2d` and `nn.LSTMCell` do.
An option that it does not support, such as `out=`, leaves the function to the recorder.

Any other torch or NumPy function runs on the host while the loop is traced, provided that no
gradient passes through it and it changes nothing in place.
So `torch.arange` and `np.searchsorted` work, but new values in their arguments are
[traced again](compile.md#control-from-data).
"""


_RECORDED = """
## In a recorded loop

Outside its loops, a recorded function may use any operation. Inside one it may use all views,
in-place forms, constructors such as `zeros_like`, and random draws, and whatever comes down to
the following ATen operations. So `einsum`, `F.normalize`, `nn.GRU` and `torch.distributions` work,
though they are not listed. A loop with any other operation stays in torch, and
`lg.explain` names it.

"""

_VECTORISED = """
## In a vectorised loop

The vectoriser takes the torch functions that are named after those ATen operations, views,
constructors, and common ones that come down to them, such as `matmul`, `einsum`, `norm` and `pad`.
Of NumPy it takes elementwise functions, reshapes and the usual reductions.

These also take or give a place that comes from data:

{placed}
A slice whose length comes from data can go to any elementwise operation, and to these:

{padded}"""


def _handled(handlers: Handlers) -> set[str]:
    targets = {name: ALIASES.get(name, name) for name in {*handlers, *ALIASES}}
    return {name for name, target in targets.items() if target in handlers}


def _in(names: Iterable[str], *owners: object) -> set[str]:
    return {name for name in names if any(hasattr(owner, name) for owner in owners)}


def _replaced(module: object) -> set[str]:
    replaced = substitutes.REPLACED
    return {fn.__name__ for fn in replaced if getattr(module, fn.__name__, None) is fn}


def _listed(names: set[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100) + "\n"


def page() -> str:
    """The text of the page."""
    in_torch, in_numpy = _handled(torch_calls.HANDLERS), _handled(numpy_calls.HANDLERS)
    layers = _in((name.replace("log_sigmoid", "logsigmoid") for name in in_torch), F)
    plain = _in(in_torch, torch, torch.Tensor) - (layers - _in(layers, torch.Tensor))
    linalg = {name.removeprefix("linalg_") for name in in_torch if name.startswith("linalg_")}
    sections = {
        "`torch` and tensor methods": plain | _replaced(torch),
        "`torch.nn.functional`": layers,
        "`torch.linalg`": linalg,
        "NumPy and array methods": _in(in_numpy, np, np.ndarray, np.linalg, np.lib.stride_tricks)
        | _replaced(np),
        "`math`, on traced floats": _replaced(math),
    }
    traced = "".join(f"\n## {title}\n\n{_listed(names)}" for title, names in sections.items())
    recorded = _in({name.partition(".")[0] for name in RULES}, torch.ops.aten)
    vectorised = _VECTORISED.format(
        placed=_listed({*placed.HANDLERS, *pools.HANDLERS}),
        padded=_listed({*padded.HANDLERS, *PADDINGS, *pools.HANDLERS}),
    )
    return _HEAD + traced + _RECORDED + _listed(recorded) + vectorised


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
