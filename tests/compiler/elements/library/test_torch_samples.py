from pathlib import Path

import pytest
from hypothesis import settings

import checks


@pytest.mark.slow
def test_torchs_own_samples():
    amount = "few" if settings().max_examples < 100 else "all"
    script = Path(__file__).with_name("torch_samples.py")
    printed = checks.run_python(script, checks.DEVICE.type, amount)
    assert int(printed.split()[-3]) > 500
