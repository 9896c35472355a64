"""A compiled function in an exported model."""

import pytest
import torch

import loopgrad as lg
from checks import strict
from loopgrad.interop.bridge import graph_op

BATCH = [{0: torch.export.Dim("batch")}]


class Scan(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)

    @strict
    def forward(self, x):
        out, h = torch.zeros_like(x), x[:, 0]
        for t in range(x.shape[1]):
            out[:, t] = h = self.linear(h).tanh() + x[:, t]
        return out


class Peaks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = torch.nn.Parameter(torch.tensor(0.9))

    @strict
    def forward(self, x):
        out, level = torch.zeros_like(x), x[0]
        for t in range(len(x)):
            level = x[t] if x[t] > level else self.decay * level
            out[t] = level
        return out


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_loop_becomes_plain_torch_with_a_dynamic_batch(is_strict):
    model, x = Scan(), torch.randn(7, 4, 3)
    program = torch.export.export(model, (x[:2].clone(),), dynamic_shapes=BATCH, strict=is_strict)
    assert "ops.loopgrad" not in program.graph_module.code
    assert program.graph_module.code.count("aten.tanh") == 4
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace():
    model, x = Scan(), torch.randn(7, 4, 3)
    torch.testing.assert_close(torch.jit.trace(model, x[:2])(x), model(x))


def test_a_branch_on_data_travels_as_a_jax_program_and_says_so(monkeypatch):
    model, sizes = Peaks(), [{0: torch.export.Dim.AUTO}]
    with pytest.warns(
        lg.CompileWarning, match=r"needs a tensor's values(.|\n)*loopgrad is imported"
    ):
        program = torch.export.export(model, (torch.randn(6),), dynamic_shapes=sizes)
    monkeypatch.setattr(graph_op, "_recipes", {})
    x = torch.randn(6)
    torch.testing.assert_close(program.module()(x), Peaks.forward.py_func(model, x))


@pytest.mark.slow
def test_onnx_refuses_a_branch_on_data():
    with pytest.raises(Exception, match="cannot be exported as plain torch"):
        torch.onnx.export(Peaks().eval(), (torch.randn(6),))


def test_a_shape_from_data_is_refused_with_both_causes():
    class Positives(torch.nn.Module):
        @strict
        def forward(self, x):
            return torch.stack([v for v in x if v > 0])

    with pytest.raises(lg.CompileError, match=r"as plain torch(.|\n)*Nor can it be compiled"):
        torch.export.export(Positives(), (torch.randn(6),))


@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
def test_a_slice_that_the_border_cuts_short_is_exported_as_python_has_it():
    class Windows(torch.nn.Module):
        def forward(self, x, starts):
            return torch.stack([x[int(start) : int(start) + 4].mean() for start in starts])

    x, starts = torch.randn(12), torch.arange(8)
    exported = torch.export.export(strict(Windows()), (x, starts)).module()
    torch.testing.assert_close(exported(x, starts + 4), Windows()(x, starts + 4))
