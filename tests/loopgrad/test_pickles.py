"""Pickles name loopgrad's functions by their modules, so those names are part of the format."""

import operator
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

import loopgrad as lg

# As the first release wrote it: its public names, and what each wrapper makes of a negation.
RELEASED = Path(__file__).with_name("released_v1.pickle")


def modules_named(value):
    opcodes = pickletools.genops(pickle.dumps(value, 2))
    modules = {text.split()[0] for opcode, text, _ in opcodes if opcode.name == "GLOBAL"}
    return {module for module in modules if module.startswith("loopgrad")}


def test_a_released_pickle_still_opens():
    stored = pickle.loads(RELEASED.read_bytes())
    names = stored.keys() & lg.__all__
    assert len(names) == 28
    assert all(stored[name] is getattr(lg, name) for name in names)
    assert [stored[name](torch.ones(1)).item() for name in ("op", "loop", "box")] == [-1] * 3
    assert repr(stored["taped"]) == "from_tensorflow(neg)"
    assert modules_named(stored) == {"loopgrad"}


@pytest.mark.parametrize("name", sorted({*lg.__all__} - {"nn"}))
def test_a_public_name_pickles_by_its_public_path(name):
    assert modules_named(getattr(lg, name)) == {"loopgrad"}
    assert pickle.loads(pickle.dumps(getattr(lg, name))) is getattr(lg, name)


def test_so_does_all_that_a_model_can_hold():
    held = [
        lg.compile(operator.neg, strict=True),
        lg.compile(torch.nn.Linear(1, 1)),
        lg.from_jax(operator.neg),
        lg.foreign(np.negative, "numeric"),
        lg.nn.DepthToSpace(2),
        lg.nn.SpaceToDepth(2),
        lg.nn.TableConv2d(1, 1, lg.TapTable.sphere(4, 4, mode="bilinear")),
        lg.nn.LocallyConnected2d(1, 1, 4, 3),
        lg.nn.DeformConv2d(1, 1, 1),
    ]
    assert modules_named(held) == {"loopgrad", "loopgrad.nn"}
