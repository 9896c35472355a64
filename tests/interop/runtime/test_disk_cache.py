import os

import pytest
import torch

import loopgrad as lg
from checks import run_python
from loopgrad.interop.runtime import disk_cache
from loopgrad.ops.tracing.jax_internals import cache_enabled

SCRIPT = """
    import sys, jax, torch, loopgrad as lg
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
    x = torch.ones(1, 4, 600, 600, requires_grad=True)
    lg.pixel_shuffle(x, 2).square().sum().backward()
    assert (x.grad == 2).all()
    print(events.count("cache_hits"), events.count("cache_misses"))
    for folder in sys.argv[1:]:
        assert jax.config.jax_compilation_cache_dir is None
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.jit(jax.numpy.sin)(1.0)
"""


def hits_and_misses(folder, *args, **env):
    env = {"JAX_ENABLE_COMPILATION_CACHE": "true", "LOOPGRAD_CACHE_DIR": str(folder)} | env
    return tuple(map(int, run_python("-c", SCRIPT, *args, **env).split()))


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_jax_stays_the_users(tmp_path):
    hits, misses = hits_and_misses(tmp_path / "ours")
    assert (hits, misses >= 2) == (0, True)
    assert hits_and_misses(tmp_path / "ours", tmp_path / "later") == (misses, 0)
    assert any((tmp_path / "later").glob("jit_sin*"))
    assert not any((tmp_path / "ours").glob("jit_sin*"))


@pytest.mark.slow
def test_the_users_own_settings_hold(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert hits_and_misses(ours, JAX_ENABLE_COMPILATION_CACHE="false") == (0, 0)
    settings = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    hits_and_misses(ours, JAX_COMPILATION_CACHE_DIR=str(theirs), **settings)
    assert any(theirs.iterdir())
    assert not ours.exists()
    assert hits_and_misses(ours, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="1000") == (0, 0)


@pytest.mark.slow
def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert hits_and_misses(tmp_path / "file" / "kernels") == (0, 0)


@pytest.mark.slow
def test_damaged_entries_are_replaced(tmp_path):
    _, kernels = hits_and_misses(tmp_path)
    cut, whole = sorted(tmp_path.glob("*-cache"))[:2]
    os.truncate(cut, 300)
    whole.with_name(whole.name.replace("-cache", "-atime")).unlink()
    assert hits_and_misses(tmp_path, PYTHONWARNINGS="error::UserWarning") == (kernels - 1, 1)
    assert hits_and_misses(tmp_path) == (kernels, 0)


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch, mode):
    tmp_path.chmod(mode)
    monkeypatch.setenv("LOOPGRAD_CACHE_DIR", str(tmp_path))
    with cache_enabled(True), pytest.warns(UserWarning, match="other users.*chmod"):
        assert lg.from_jax(lambda x: 2 * x)(torch.ones(())) == 2
        assert disk_cache.describe().startswith("off")
    assert not list(tmp_path.iterdir())
