"""A function's source is used only if it is that of the code which runs."""

import runpy

import pytest
import torch

import loopgrad as lg
from checks import randn, run_python, strict
from loopgrad.compiler.source import definition_of

SOURCE = """
def total(x):
    s = 0
    for i in range(2):
        s = s + x[i, 1 - i] * [k * 3 for k in range(2)][i]
        s = s * s
    return s
"""


@pytest.mark.parametrize(
    "edit", [("i, 1 - i", "1 - i, i"), ("k * 3", "k * 4"), ("        s = s * s", "    s = s * s")]
)
def test_a_source_that_was_edited_after_its_import(edit, tmp_path):
    file = tmp_path / "layer.py"
    file.write_text(SOURCE)
    total = runpy.run_path(str(file))["total"]
    file.write_text(SOURCE.replace(*edit))
    assert definition_of(total) is None
    with pytest.warns(lg.CompileWarning):
        torch.testing.assert_close(lg.compile(total)(x := randn(2, 2)), total(x))


def test_a_source_that_was_edited_and_reloaded(tmp_path):
    file, x = tmp_path / "layer.py", randn(2, 2)
    for source in (SOURCE, SOURCE.replace("i, 1 - i", "1 - i, i") + "\n"):
        file.write_text(source)
        total = runpy.run_path(str(file))["total"]
        torch.testing.assert_close(strict(total)(x), total(x))


@pytest.mark.parametrize(
    "lines",
    [
        ("continue", "break"),
        ("pass", "break"),
        ("s += x[0, 1] - x[1, 0]", "s += x[1, 0] - x[0, 1]"),
    ],
)
def test_a_reloaded_edit_that_moves_no_name(lines, tmp_path):
    file, x = tmp_path / "layer.py", randn(2, 2)
    for i, line in enumerate(lines):
        body = f" s = 0\n for i in range(3):\n  if i == 1:\n   {line}\n  s += x[0, 0]\n return s\n"
        file.write_text("def total(x):\n" + body + "\n" * i)
        total = runpy.run_path(str(file))["total"]
        torch.testing.assert_close(strict(total)(x), total(x))


def test_a_function_from_a_timed_notebook_cell_has_its_source():
    script = r"""
        from IPython import InteractiveShell

        for step in (2, 3):
            InteractiveShell.instance().run_cell(f'''%%time

        import torch, loopgrad as lg
        @lg.compile(strict=True, through_numpy=True)
        def every(x):
            return torch.stack([x[i] for i in range(0, len(x), {step})])
        ''').raise_error()
            InteractiveShell.instance().run_cell("print(every(torch.arange(4)))").raise_error()
    """
    printed = run_python("-c", script)
    assert "tensor([0, 2])" in printed and "tensor([0, 3])" in printed
