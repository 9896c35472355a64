"""The examples in docstrings, in the README and in `docs/` run."""

import ast
import doctest
import importlib
import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from sybil import Sybil
from sybil.parsers.markdown import PythonCodeBlockParser

import loopgrad
import passes
from checks import import_or_skip, run_source

ROOT = Path(__file__).parents[1]
SOURCE = "loopgrad", "compiler", "interop", "ops"
PAGES = "compile", "deploying", "drop_ins", "fused", "guide", "interop", "ops", "saved_activations"
NEEDS_TENSORFLOW = pytest.param("docs/foreign.md", marks=pytest.mark.slow)


def test_docstrings():
    """They are read from the source, as doctest passes over a function with a public path."""
    public = {name: getattr(loopgrad, name) for name in loopgrad.__all__}
    known = {"jnp": jnp, "torch": torch, "np": np}
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner()
    for file in (file for folder in SOURCE for file in (ROOT / folder).rglob("*.py")):
        path = ".".join(file.relative_to(ROOT).with_suffix("").parts).removeprefix("loopgrad.")
        names = public | vars(importlib.import_module(f"loopgrad.{path}".removesuffix(".__init__")))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text, name = ast.get_docstring(node) or "", getattr(node, "name", file.stem)
                runner.run(parser.get_doctest(text, names | known, name, str(file), None))
    assert runner.failures == 0
    assert runner.tries > 50


def test_each_folder_is_a_package_that_says_what_it_is_for():
    folders = {file.parent for folder in SOURCE for file in (ROOT / folder).rglob("*.py")}
    names = (".".join(x.relative_to(ROOT).parts).removeprefix("loopgrad") for x in folders)
    assert all(
        importlib.import_module(f"loopgrad.{x.strip('.')}".strip(".")).__doc__ for x in names
    )


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in PAGES), NEEDS_TENSORFLOW]
)
def test_pages(page):
    examples = list(Sybil([PythonCodeBlockParser()]).parse(ROOT / page))
    assert examples
    namespace = {"__name__": "page"}
    for example in examples:
        for peer in ("flax.nnx", "onnxruntime"):
            if peer.partition(".")[0] in example.parsed:
                import_or_skip(peer)
        run_source(str(example.parsed), namespace)


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"`([\w.]+)`", (ROOT / "docs/api.md").read_text())
    names = {*loopgrad.__all__, *(f"nn.{name}" for name in loopgrad.nn.__all__)}
    assert names - set(listed) == {"nn"}


def test_the_list_of_operations_is_current():
    script = runpy.run_path(ROOT / "docs/list_operations.py")
    assert script["PAGE"].read_text() == script["page"](), "run python docs/list_operations.py"


def test_the_architecture_page_shows_what_the_passes_give(no_xla):
    page = ROOT / "docs/architecture.md"
    (example,) = Sybil([PythonCodeBlockParser()]).parse(page)
    fn, x = run_source(str(example.parsed), {"__name__": "page"})["fold"], torch.ones(8)
    reading = passes.reading_of(fn, x, x[0])
    for program in reading.as_read, reading.program:
        lines = passes.program_text(program).splitlines()
        loop = "\n".join(line for line in lines if line.startswith(("for", " ")))
        assert f"```text\n{loop}\n```" in page.read_text()


def test_the_files_that_the_docs_name_exist():
    folders = (*SOURCE, "docs", "examples", "tests")
    tracked = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name in re.findall(r"[\w/]+\.py\b", page.read_text()):
            assert any(path.endswith(f"/{name.lstrip('/')}") for path in tracked), (page.name, name)


def test_private_names_of_other_packages_are_used_in_the_modules_for_them():
    private = re.compile(r"\b(jax|torch|sys|os|logging|importlib)(\.\w+)*\._(?!_)|partial_eval")
    files = (file for folder in SOURCE for file in (ROOT / folder).rglob("*.py"))
    users = {file.name for file in files if private.search(file.read_text())}
    assert users == {f"{name}_internals.py" for name in ("jax", "torch", "dynamo", "python")}
