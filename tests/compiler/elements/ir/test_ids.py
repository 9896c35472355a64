import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loopgrad.compiler.elements.ir.ids import CUT, FIRST, translate
from loopgrad.compiler.elements.ir.log import Event, Kind, Log
from loopgrad.compiler.elements.ir.sorting import group, stable_order
from passes import shown

pytestmark = pytest.mark.usefixtures("no_xla")

keys = st.lists(st.integers(0, 5) | st.integers(0, 2**62), min_size=1).map(np.array)


def test_a_translated_table_keeps_its_cuts_and_its_broadcasts():
    table = np.broadcast_to(np.array([2, 3 | CUT], np.int32), (3, 2))
    translated = translate(table, np.array([0, 1, 7, 8], np.int32))
    assert (shown(translated), translated.strides[0]) == ("7 8* 7 8* 7 8*", 0)


def test_an_alias_of_an_alias_resolves_to_the_value():
    log = Log()
    log.add(Event(Kind.INPUT, 0, None, [], (1,), torch.float32, FIRST))
    log.add(Event(Kind.ALIAS, None, None, [np.array([2, 3 | CUT])], (2,), torch.float32, log.size))
    assert shown(log.resolver()(np.array([0, 2, 3, 4]))) == "0 2 2 2*"


@given(keys)
def test_the_stable_order_is_numpys(values):
    assert stable_order(values).tolist() == np.argsort(values, kind="stable").tolist()


@given(keys)
def test_groups_are_the_distinct_values(values):
    members, numbers = group(values)
    assert values[members][numbers].tolist() == values.tolist()
    assert len(members) == len(set(values.tolist()))
