"""Which library code a trace may run."""

import itertools
import math
import os
import random
import time

import numpy as np
import pytest
import torch

import loopgrad as lg
from loopgrad.compiler.elements.admission import allowed
from loopgrad.compiler.guards.libraries import module_of

pytestmark = pytest.mark.usefixtures("no_xla")


def may_call(fn):
    return allowed.may_call(fn, None, module_of(fn, None))


@pytest.mark.parametrize("fn", [len, math.sqrt, itertools.product, np.arange, torch.cat])
def test_code_that_only_computes_may_run(fn):
    assert may_call(fn)


@pytest.mark.parametrize(
    "fn", [print, open, time.time, os.getenv, random.randint, np.save, torch.manual_seed]
)
def test_code_with_an_effect_or_a_changing_answer_may_not(fn):
    assert not may_call(fn)


@pytest.mark.parametrize("op", [lg.foreign(np.sin, "numeric"), lg.from_jax(abs)])
def test_nor_may_a_wrapper_that_has_taken_the_name_of_harmless_code(op):
    assert not may_call(op)
