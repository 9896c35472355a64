"""A Hypothesis generator of loop programs: nests, branches, views, recurrences and objects."""

import collections
import functools
import math

import numpy as np
import torch
from hypothesis import note
from hypothesis import strategies as st

import checks
from later_calls import later_values

SIZE = 5

_FRAME = """\
class Tickets:
    def __init__(self):
        self.count = 0

    @property
    def next(self):
        self.count += 1
        return self.count

    def __getitem__(self, i):
        return (self.next + i) % 5

class Pair:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def __mul__(self, other):
        return self.a * other.b if isinstance(self.a, torch.Tensor) else self.b

class Registry(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) + 1

class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)

@functools.cache
def mirror(i):
    return 4 - i

TANH = torch.nn.Tanh()
LAYERS, REGISTRY = torch.nn.Sequential(TANH, torch.nn.Softplus(), TANH), Registry(one=0)

def program(x, w, order):
    a, b = x.clone(), torch.zeros_like(x)
    s, row, view = w[0] * 1, w * 1, a[0]
    k, items = 0, [w[1] * 1]
    kept, tickets = [], Tickets()
{}
    return a.clone(), b.clone(), s.clone(), row.clone(), torch.stack(items + kept), k, tickets.count
"""


class _Writer:
    """`names` are the loop variables in scope. Every index that it writes is in range."""

    def __init__(self, draw, branches_on_data, uses_data, has_objects, may_fall_back):
        self.draw, self.branches_on_data, self.uses_data = draw, branches_on_data, uses_data
        self.has_objects, self.may_fall_back = has_objects, may_fall_back

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def fill(self, template, names, depth=0):
        """Replace each of <i>, <s>, <v> and <c> with an index, scalar, vector or condition."""
        head, *parts = template.split("<")
        makers = {"i": self.index, "s": self.scalar, "v": self.vector, "c": self.condition}
        for part in parts:
            is_hole = part[1:2] == ">"
            head += makers[part[0]](names, depth + 1) + part[2:] if is_hole else "<" + part
        return head

    def index(self, names, depth):
        i, j = self.pick(*names or ["1"]), self.pick(*names or ["2"])
        options = [i, f"{i} - 1", "0", f"({i} + {j}) % {SIZE}", f"{i} // 2", f"-1 - {i}"]
        options += [f"k % {SIZE}", f"max({i}, {j})", f"TABLE[{i}]"]
        options += [f"tickets[{i}]", f"mirror(int({i}))", "REGISTRY['one']"] * self.has_objects
        if self.uses_data:
            options += [f"order[{i}]", f"int(order[{j}])", f"int(x[{i}, {j}] * 3) % {SIZE}"]
        return self.pick(*options)

    def scalar(self, names, depth):
        options = ["x[<i>, <i>]", "a[<i>, <i>]", "b[<i>][<i>]", "w[<i>]", "s", "view[<i>]"]
        if depth < 3:
            options += ["(<s> + <s>)", "(<s> * <s>).sin()", "(<s> - 0.5 * <s>)", "<s>.tanh()"]
            options += ["<v>.mean()", "<v>[: <i>].sum()", "<v>.max()", "max(<s>, <s>)"]
            options += ["<s>.relu()", "(<s> * (<i>)).cos()", "<s>.detach()", "(<v> @ <v>).sin()"]
            options += ["(<s> if <c> else <s>)", "((<s> * 0.5).sin() ** abs(<i>))", "<s>.abs()"]
            options += ["(Pair(<s>, 0) * Pair(0, <s>))", "(<s> / tickets.next)"] * self.has_objects
            options += ["Reversed.apply(<s>)"] * self.may_fall_back
            options += ["<v>[order > (<i>)].sum()", "a[:, order >= 0].mean()"] * self.uses_data
            options += ["<v>[x[<i>] > 0].sum()", "<v>[w > 0].mean()"] * self.uses_data
            options += ["w[x[<i>].topk(2).indices[1]]", "w[x[<i>].argmax()]"] * self.uses_data
        return self.fill(self.pick(*options), names, depth)

    def vector(self, names, depth):
        options = ["x[<i>]", "a[<i>]", "a[:, <i>]", "b[<i>]", "w", "row", "view"]
        if depth < 3:
            options += ["(<v> + <v>)", "(<v> * <s>).sin()", "<v>.flip(0)", "<v>.softmax(0)"]
            options += ["(x @ <v>).tanh()", "<v>.roll(1)", "<v>.clamp(min=0)"]
            options += ["LAYERS(<v>)", "torch.stack([*map(torch.sin, <v>)])"] * self.has_objects
        return self.fill(self.pick(*options), names, depth)

    def condition(self, names, depth):
        options = ["(<i>) % 2 == 0", "(<i>) < (<i>)", "0 < (<i>) < 3"]
        if depth < 2:
            options += ["(<c> and <c>)", "(<c> or not <c>)"]
        if self.branches_on_data:
            options += ["<s> > 0.1234", "-0.77 < <s> < 0.33"] * 2
        return self.fill(self.pick(*options), names, depth)

    def statement(self, names, depth):
        simple = [
            *("a[<i>, <i>] = <s>", "b[<i>, <i>] = <s>", "b[<i>, <i>] += <s> * 0.5"),
            *("a[<i>] = <v> * 0.5", "b[:, <i>] += <v> * 0.25", "a[<i>][<i>] *= <s>.cos()"),
            *("b[<i>, : <i>] = <s> * 1", "a[<i>, 1::2] -= <s>.sin()", "b[<i>, <i>] = 0.5"),
            *("s = <s>", "s = s * 0.5 + <s>.sin()", "row = (row + <v>).tanh()", "k += 1"),
            *("view = a[<i>]", "view = b[:, <i>]", "view[<i>] = <s>", "view += <v>.sin()"),
            *("items.append(<s>)", "kept.append(<s> * 2)", "kept.append(<s>)"),
            "t = <s> * 1\nb[<i>, <i>] = t * t.cos()",
            "few = [<s>]\nif <c>:\n    few.append(<s>)\na[<i>, <i>] = sum(few) / len(few)",
            *["b[:, order >= (<i>)] = <s> * 1"] * self.uses_data,
            *["LOG.append(<i>)"] * self.has_objects,
            *["n = 0\nfor v in x[<i>]:\n    if v > 0:\n        n += 1\ns = s * (1 / n)"]
            * self.branches_on_data,
            # At zero these have no finite slope, and the branch leaves them out.
            *["t = x[<i>, <i>]\nr = (t * t).sqrt()\nif t != 0:\n    b[<i>, <i>] += r"]
            * self.branches_on_data,
            *["t = w[<i>]\nr = (<v> / t).tanh()\nif t != 0:\n    row = r"] * self.branches_on_data,
            *["try:\n    b[<i>, 3 * (<i>)] = <s>\nexcept IndexError:\n    k += 1"]
            * self.has_objects,
            *["try:\n    s = s * math.sqrt(x[<i>, <i>].item())\nexcept ValueError:\n    k += 1"]
            * self.may_fall_back,
        ]
        kind = self.pick("simple", "simple", "simple", "loop", "if", "exit") if depth < 4 else ""
        if kind == "loop" and len(names) < 3:
            return self.loop(names, depth)
        if kind == "exit":
            return self.fill(f"if <c>:\n    {self.pick('continue', 'continue', 'break')}", names)
        if kind == "if":
            text = self.fill("if <c>:\n", names) + self.block(names, depth + 1)
            return f"{text}\nelse:\n{self.block(names, 4)}" if self.pick(False, True) else text
        return self.fill(self.pick(*simple), names)

    def loop(self, names, depth):
        name, outer = "ijl"[len(names)], names[-1] if names else "3"
        ranges = [f"range({SIZE})", f"range(1, {SIZE})", f"reversed(range({SIZE}))", "TABLE"]
        ranges += [f"range({outer})", f"range({outer}, {SIZE}, 2)"]
        ranges += [f"range(order[{outer}])"] * self.uses_data
        head = self.pick(
            *(f"for {name} in {values}:" for values in ranges),
            f"for {name}, row in enumerate(x):",
            f"{name} = -1\nwhile {name} < 3:\n    {name} += 1",
        )
        return f"{head}\n{self.block([*names, name], depth + 1)}"

    def block(self, names, depth):
        parts = [self.statement(names, depth) for _ in range(self.pick(1, 2, 3))]
        return _indented("\n".join(parts))


def _indented(text):
    return "\n".join("    " + line for line in text.splitlines())


@st.composite
def programs(draw, may_fall_back=False, has_objects=True):
    """The source of `program(x, w, order)`."""
    writer = _Writer(draw, *(draw(st.booleans()) for _ in range(3)), may_fall_back)
    writer.has_objects &= has_objects
    loops = [writer.loop([], 0) for _ in range(writer.pick(1, 2))]
    frame = (
        _FRAME if has_objects else _FRAME.replace("Tickets()", "()").replace("tickets.count", "0")
    )
    return frame.format(_indented("\n".join(loops)))


def load(source):
    """The program, and the log that it may append to."""
    note(source)
    known = {"torch": torch, "functools": functools, "math": math, "__name__": "cell"}
    known |= {"TABLE": np.array([3, 0, 4, 4, 1]), "LOG": collections.deque()}
    return checks.run_source(source, known)["program"], known["LOG"]


def later_arguments(seed):
    torch.manual_seed(seed)
    for x, w in later_values((SIZE, SIZE), (SIZE,)):
        yield x, w, torch.randint(SIZE, (SIZE,), device=checks.DEVICE)
