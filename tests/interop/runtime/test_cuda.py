"""The CUDA path: first what can be checked without a card, then what needs one."""

import contextlib
import weakref
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import pytest
import torch

import loopgrad as lg
from checks import assert_same
from loopgrad.interop import settings
from loopgrad.interop.runtime import handoff, streams

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CARD = torch.device("cuda", 0)


@contextlib.contextmanager
def matmul_precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def stream(monkeypatch):
    """Torch's CUDA calls, mocked so that the card's hand-off can run on CPU tensors."""
    stream = Mock()
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    yield stream
    streams._dropped.clear()


def test_a_dropped_output_is_held_until_its_stream_catches_up(stream):
    made, event = [], stream.record_event.return_value

    def compiled(x):
        y = x + 1
        made.append(weakref.ref(y))
        return [y]

    (y,) = handoff._run_on_cuda(compiled, CARD, [torch.ones(9, requires_grad=True)[1:]])
    view = y[:2]
    del y
    assert view.tolist() == [2, 2]
    assert not stream.record_event.called
    del view
    for finished in (False, True):
        event.query.return_value = finished
        streams.release_finished()
        assert (made[0]() is None) == finished


def test_graph_capture_is_refused(stream, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        handoff._run_on_cuda(Mock(), CARD, [])


def test_a_card_that_jax_cannot_use_gets_the_cure(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", Mock(side_effect=RuntimeError("Unknown backend")))
    with pytest.raises(RuntimeError, match=r"(?s)'cuda:7'.*Unknown backend.*jax\[cuda1"):
        handoff.jax_device(torch.device("cuda", 7))


def test_the_tf32_switch_selects_the_target():
    assert settings.target_for(CARD).precision == "highest"
    with matmul_precision("high"):
        assert settings.target_for(CARD).precision == "tensorfloat32"
        assert settings.target_for(torch.device("cpu")).precision == "highest"


@needs_card
def test_each_card_runs_its_own_tensors_and_is_left_to_torch():
    for index in range(torch.cuda.device_count()):
        x = torch.randn(4097, device=f"cuda:{index}", requires_grad=True)
        assert_same(lambda x: lg.from_jax(jnp.sin)(x[1:]), lambda x: x[1:].sin(), x)
        free, total = torch.cuda.mem_get_info(index)
        assert free > total / 2


@needs_card
def test_a_side_stream_is_ordered_in_both_directions():
    op, native = lg.from_jax(jnp.negative), jnp.zeros(1 << 24)
    with torch.cuda.stream(torch.cuda.Stream()):
        x, samples = torch.empty(1 << 24, device=CARD), []
        for step in range(30):
            torch.cuda._sleep(20_000_000)
            y = op(x.fill_(step))
            x.zero_()
            torch.cuda._sleep(20_000_000)
            samples.append(y[::4096].clone())
            del y
            native = native + 1  # would take y's memory, and waits for no torch kernel
        assert all((sample == -step).all() for step, sample in enumerate(samples))


@needs_card
def test_float32_products_are_exact_unless_tf32_is_allowed():
    op, eye = lg.from_jax(jnp.matmul), torch.eye(256, device=CARD)
    x = torch.full_like(eye, 1 + 2**-12)
    with matmul_precision("high"):
        op(x, eye)
    assert torch.equal(op(x, eye), x)


@needs_card
def test_a_pinned_tensor_stays_on_the_cpu():
    x = torch.randn(64).pin_memory()
    torch.testing.assert_close(lg.from_jax(jnp.sin)(x), x.sin())
