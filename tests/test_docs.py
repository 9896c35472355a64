"""The examples in docstrings, in the README and in `docs/` run."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import jax.numpy as jnp
import pytest
import torch
from sybil import Sybil
from sybil.parsers.markdown import PythonCodeBlockParser

import loopgrad

ROOT = Path(__file__).parents[1]


def test_docstrings():
    names = [m.name for m in pkgutil.walk_packages(loopgrad.__path__, "loopgrad.")]
    for package in ("loopgrad.ops", "loopgrad.interop"):
        path = importlib.import_module(package).__path__
        names += [m.name for m in pkgutil.walk_packages(path, f"{package}.")]
    known = {"jnp": jnp, "torch": torch, "np": importlib.import_module("numpy")}
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs=known)
        for name in {"loopgrad", *names}
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 15


@pytest.mark.parametrize("page", ["README.md", "docs/ops.md", "docs/interop.md"])
def test_pages(page):
    examples = list(Sybil([PythonCodeBlockParser()]).parse(ROOT / page))
    assert examples
    for example in examples:
        example.evaluate()
