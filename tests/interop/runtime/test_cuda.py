"""What can be checked of the CUDA path with no device at all. The rest is in `tests/gpu`."""

import re
from unittest.mock import Mock

import jax
import pytest
import torch

from checks import run_python
from loopgrad.interop import settings
from loopgrad.interop.runtime import devices

CARD = torch.device("cuda", 0)


def test_a_card_that_jax_cannot_use_gets_the_cure(monkeypatch):
    devices.start(torch.device("cpu"))
    monkeypatch.setattr(jax, "local_devices", Mock(side_effect=RuntimeError("Unknown backend")))
    with pytest.raises(RuntimeError, match=r"(?s)'cuda:7'.*Unknown backend.*jax\[cuda1"):
        devices.jax_device(torch.device("cuda", 7))
    monkeypatch.setattr(jax, "local_devices", lambda backend: [Mock(local_hardware_id=0)])
    with pytest.raises(RuntimeError, match=r"'cuda:7'.*jax_cuda_visible_devices"):
        devices.jax_device(torch.device("cuda", 7))


@pytest.mark.parametrize(
    ("ranks", "device", "theirs", "opened"),
    [
        ("8", "cuda:5", "all", "5"),
        ("8", "cpu", "all", "3"),
        ("4", "cuda:5", "all", "all"),  # A rank may have two GPUs.
        ("", "cuda:5", "all", "all"),
        ("8", "cuda:5", "4,5", "4,5"),
    ],
)
def test_a_rank_opens_its_own_card_alone(monkeypatch, ranks, device, theirs, opened):
    seen = []
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(devices, "runtime_has_started", lambda: False)
    monkeypatch.setattr(
        jax, "local_devices", lambda: seen.append(jax.config.read(devices._VISIBLE))
    )
    jax.config.update(devices._VISIBLE, theirs)
    try:
        devices.start(torch.device(device))
    finally:
        jax.config.update(devices._VISIBLE, "all")
    assert seen == [opened]


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "lg.pixel_shuffle(x.view(1, 40, 1, 1), 2)",
        "lg.remap(x.view(1, 1, 40), list(range(40)))",
        "lg.compile(layers.count, strict=True)(x.view(40, 1))",
        "lg.compile(layers.count, strict=True)(x.expand(9000, 40).T / 9000)",
    ],
)
def test_a_broken_back_end_leaves_cpu_tensors_working(call, tmp_path):
    (tmp_path / "layers.py").write_text(
        "import torch\n"
        "def count(x):\n"
        "    h, hs = x[0], []\n"
        "    for t in range(len(x)):\n"
        "        h = torch.maximum(h, x[t] * torch.tensor(1.0))\n"
        "        hs.append(h)\n"
        "    return torch.stack(hs)\n"
    )
    script = f"""
        import logging, sys
        sys.path.append({str(tmp_path)!r})
        import jax.extend.backend, torch, layers, loopgrad as lg

        def broken():
            raise RuntimeError("cuDNN is too old")

        jax.extend.backend.register_backend_factory("card", broken, priority=90, fail_quietly=False)
        x = torch.ones(40)
        logging.getLogger("loopgrad").addHandler(logging.StreamHandler(sys.stdout))
        print(round({call}.sum().item()))
    """
    printed = run_python("-c", script, JAX_PLATFORMS="")
    assert re.fullmatch(r"(?s)JAX will use the CPU only.*cuDNN is too old.*\n40\n", printed)


def test_the_tf32_switch_selects_the_target():
    assert settings.target_for(CARD).precision == "highest"
    torch.set_float32_matmul_precision("high")
    try:
        assert settings.target_for(CARD).precision == "tensorfloat32"
        assert settings.target_for(torch.device("cpu")).precision == "highest"
    finally:
        torch.set_float32_matmul_precision("highest")
