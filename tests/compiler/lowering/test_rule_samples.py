from pathlib import Path

import pytest
from hypothesis import settings

import checks


@pytest.mark.slow
@pytest.mark.parametrize("way", ["xla", "fused"])
def test_every_rule_on_torchs_own_samples(way):
    amount = "few" if settings().max_examples < 100 else "all"
    printed = checks.run_python(
        Path(__file__).with_name("rule_samples.py"), checks.DEVICE.type, amount, way
    )
    assert int(printed.split()[-3]) > 150
