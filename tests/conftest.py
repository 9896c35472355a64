import collections
import logging
import os
import sys
import zlib

import jax
import pytest
import torch
from hypothesis import settings

import card_forms
import checks
from loopgrad.compiler.choice import front_ends
from loopgrad.compiler.choice.variants import FrontEnd
from loopgrad.compiler.errors import FAULTS, CompileError

NEEDS_TENSORFLOW = "test_tape.py"

settings.register_profile("usual", max_examples=12, deadline=None, derandomize=True, database=None)
settings.register_profile("quick", settings.get_profile("usual"), max_examples=4)
settings.register_profile("long", max_examples=200, deadline=None, database=None)
settings.load_profile("usual")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests' tensors live: cpu or cuda")
    parser.addoption("--quick", action="store_true", help="no slow tests, and unoptimised XLA")
    parser.addoption("--card-forms", action="store_true", help="the CPU runs the forms for a GPU")
    parser.addoption("--cases", type=int, help="at most this many of each test's parameter cases")


def pytest_configure(config):
    sys.path.append(str(config.rootpath))  # For `gpu`. Last, so that it hides nothing installed.
    if config.getoption("--card-forms"):
        card_forms.switch(True)
    checks.DEVICE = torch.device(config.getoption("--device"))
    # No test may pass on a kernel that an earlier run stored, here or in a process that it starts.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["LOOPGRAD_MODE"] = "compiled"  # nor by running plain torch for speed
    torch.backends.cudnn.allow_tf32 = False
    if config.getoption("--quick"):
        jax.config.update("jax_disable_most_optimizations", True)
        settings.load_profile(config.getoption("--hypothesis-profile") or "quick")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--quick") and collection_path.name == NEEDS_TENSORFLOW) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.name == NEEDS_TENSORFLOW:
            item.add_marker("slow")
    kept = [x for x in items if not (config.getoption("--quick") and x.get_closest_marker("slow"))]
    chosen = _sample(kept, config.getoption("--cases"))
    config.hook.pytest_deselected(items=[x for x in items if x not in chosen])
    items[:] = [x for x in items if x in chosen]


def _sample(items, most):
    """The same cases in every run, taken from all over each test's list."""
    by_test = collections.defaultdict(list)
    for item in sorted(items, key=lambda x: zlib.crc32(x.nodeid.encode())):
        by_test[item.nodeid.partition("[")[0]].append(item)
    return {item for cases in by_test.values() for item in cases[:most]}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def faults():
    """A user gets a fallback for an exception of the compiler's own, but a test fails on it."""
    seen, handler = [], logging.Handler()
    handler.emit = lambda record: seen.append(record.exc_info[1])
    FAULTS.addHandler(handler)
    FAULTS.setLevel(logging.DEBUG)
    yield seen
    FAULTS.removeHandler(handler)
    if seen:
        raise seen[0]


@pytest.fixture(autouse=True)
def _no_assert_in_a_kernel(request):
    """A GPU does not survive an index out of range, so loopgrad must not make one up."""
    is_expected = request.node.get_closest_marker("asserts_on_a_gpu")
    if is_expected and checks.is_on_a_gpu():
        pytest.skip("torch would trigger an assertion on the GPU, and no later test could run")
    before = checks.STAND_IN and checks.STAND_IN.counts()
    yield
    assert is_expected or not before or not checks.STAND_IN.counts().since(before).asserts


@pytest.fixture(scope="module")
def as_on_a_card(request):
    """The CPU runs the forms that a GPU would."""
    card_forms.switch(True)
    yield
    card_forms.switch(request.config.getoption("--card-forms"))


@pytest.fixture
def cpu_forms(pytestconfig):
    if pytestconfig.getoption("--card-forms") or checks.DEVICE.type != "cpu":
        pytest.skip("it looks inside the form for a CPU")


@pytest.fixture
def jax_on_the_cpu():
    """Even where JAX has a GPU."""
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    yield
    jax.config.update("jax_default_device", None)


@pytest.fixture
def unchecked(monkeypatch):
    """No program is compared with the plain function, as for a loop that is too long for that."""
    monkeypatch.setattr("loopgrad.compiler.choice.assessment.can_try", lambda state: False)


@pytest.fixture
def vectorised_only(monkeypatch):
    monkeypatch.setattr(front_ends, "_is_recordable", lambda *_: False)


@pytest.fixture
def recorded_first(monkeypatch):
    """The recorder is asked first, even for loops over single elements."""
    monkeypatch.setattr(front_ends, "_suits_recorder", lambda _: True)


@pytest.fixture
def recorded_only(monkeypatch):
    ask = front_ends._ask

    def only_the_recorder(call, subject, reach, variant, *more):
        variant.front_ends = [FrontEnd.RECORDER]
        if not front_ends._is_recordable(call, subject, reach):
            raise CompileError("the vectoriser is off")
        return ask(call, subject, reach, variant, *more)

    monkeypatch.setattr(front_ends, "_ask", only_the_recorder)


@pytest.fixture
def unlifted(monkeypatch):
    """A function is compiled as one unit, loop or no loop, as it is for JAX arrays and graphs."""
    monkeypatch.setattr("loopgrad.compiler.lifting.following.is_transformed", lambda: True)


@pytest.fixture
def no_xla():
    """The test is of one pass alone, so nothing may be compiled."""
    events = []

    def listen(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert "/jax/core/compile/backend_compile_duration" not in events
