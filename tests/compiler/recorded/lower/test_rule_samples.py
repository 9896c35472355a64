from pathlib import Path

import pytest
from hypothesis import settings

import checks


@pytest.mark.slow
def test_every_rule_on_torchs_own_samples():
    amount = "few" if settings().max_examples < 100 else "all"
    printed = checks.run_python(
        Path(__file__).with_name("rule_samples.py"), checks.DEVICE.type, amount
    )
    assert int(printed.split()[-3]) > 150
