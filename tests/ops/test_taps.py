import copy
import json
import math
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import loopgrad as lg

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")

RNG = np.random.default_rng(0)
RING = np.stack([RNG.integers(20, size=(15, 20, 8)), RNG.integers(15, size=(15, 20, 8))], 2)


def as_dict(ring, entry=np.matrix):
    return {pixel: entry(ring[pixel]) for pixel in np.ndindex(ring.shape[:2])}


def changed(position, value):
    ring = RING.astype(type(value))
    ring[position] = value
    return ring


def test_ring_layout():
    taps = lg.TapTable.from_ring(RING)
    places = [(2, 1), (2, 2), (1, 2), (0, 2), (0, 1), (0, 0), (1, 0), (2, 0)]
    for k, (p, q) in enumerate(places):
        assert (taps.cols[:, :, p, q] == RING[:, :, 0, k]).all()
        assert (taps.rows[:, :, p, q] == RING[:, :, 1, k]).all()
    assert (taps.rows[3, 7, 1, 1], taps.cols[3, 7, 1, 1]) == (3, 7)


RING_FORMS = {
    "uint8, whose flat index would overflow": lambda r: r.astype(np.uint8),
    "whole floats": lambda r: r.astype(np.float16),
    "big-endian, in Fortran order": lambda r: np.asfortranarray(r.astype(">i4")),
    "tensor": torch.tensor,
    "bfloat16 parameter": lambda r: torch.nn.Parameter(torch.tensor(r).bfloat16()),
    "JAX array": jnp.asarray,
    "JSON": lambda r: json.loads(json.dumps(r.tolist())),
    "lists of matrices": lambda r: [[np.matrix(m) for m in row] for row in r],
    "lists of tensors": lambda r: [list(row) for row in torch.tensor(r)],
    "dict": as_dict,
    "dict of tensors": lambda r: as_dict(r, torch.tensor),
    "dict reversed": lambda r: dict(reversed(as_dict(r).items())),
    "dict with NumPy keys": lambda r: {tuple(np.uint8(k)): m for k, m in as_dict(r).items()},
    "dict with float keys": lambda r: {tuple(map(float, k)): m for k, m in as_dict(r).items()},
    "dict from np.load": lambda r: np.array(as_dict(r)),
}


@pytest.mark.parametrize("form", RING_FORMS)
def test_every_form_of_a_ring_gives_the_same_table(form):
    taps, clean = lg.TapTable.from_ring(RING_FORMS[form](RING)), lg.TapTable.from_ring(RING)
    assert taps == clean
    assert hash(taps) == hash(clean)


@pytest.mark.parametrize(
    ("ring", "error", "message"),
    [
        (lambda: changed((2, 3, 0, 4), 77), IndexError, r"`ring\[2, 3\]\[0, 4\]` is 77.*0 to 19"),
        (lambda: changed((2, 3, 1, 4), 15), IndexError, "is 15.*rows are 0 to 14"),
        (lambda: changed((0, 0, 0, 0), -1), IndexError, "is -1"),
        (lambda: changed((0, 0, 0, 0), 2**32), IndexError, "4294967296"),
        (lambda: changed((1, 1, 1, 1), 2.5), ValueError, r"2\.5.*np\.rint"),
        (lambda: changed((1, 1, 1, 1), math.nan), ValueError, "nan"),
        (lambda: RING.swapaxes(2, 3), ValueError, r"\(15, 20, 8, 2\)"),
        (lambda: RING > 0, TypeError, "bool"),
        (lambda: "ring.npy", TypeError, "str"),
        (lambda: [[[[0] * 8, [0] * 7]]], ValueError, "ragged"),
        (dict, ValueError, "empty"),
        (lambda: {k: m for k, m in as_dict(RING).items() if k != (2, 3)}, ValueError, r"\(2, 3\)"),
        (lambda: as_dict(RING) | {(10**12, 0): RING[0, 0]}, ValueError, r"\(15, 0\)"),
        (lambda: as_dict(RING) | {(4, 5): RING[0, 0].T}, ValueError, r"\(4, 5\).*\(8, 2\)"),
        (lambda: {str(k): m for k, m in as_dict(RING).items()}, ValueError, r"key '\(0, 0\)'"),
    ],
)
def test_a_bad_ring_is_named(ring, error, message):
    with pytest.raises(error, match=message):
        lg.TapTable.from_ring(ring())


def test_bad_constructor_arguments_are_named():
    zeros = np.zeros((2, 3, 1, 1), int)
    with pytest.raises(ValueError, match=r"`cols` \(2, 3, 1\)"):
        lg.TapTable(zeros, zeros[..., 0])
    with pytest.raises(IndexError, match=r"`rows\[0, 0, 0, 0\]` is 2"):
        lg.TapTable(zeros + 2, zeros)
    with pytest.raises(ValueError, match="`kernel_size` is 4"):
        lg.TapTable.sphere(4, 4, 4)
    with pytest.raises(ValueError, match="`w` is 0"):
        lg.TapTable.sphere(4, 0)
    with pytest.raises(ValueError, match="limit"):
        lg.TapTable.sphere(10**5, 10**5)


def test_sphere_is_the_inverse_gnomonic_projection():
    h, w = 17, 36
    taps = lg.TapTable.sphere(h, w, (3, 5))
    rows, cols = taps.rows, taps.cols
    for i, j, p, q in np.ndindex(h, w, 3, 5):
        across, up = (q - 2) * 2 * math.pi / w, (1 - p) * math.pi / h
        x, y = math.tan(across), math.tan(up) / math.cos(across)
        phi, rho = math.pi / 2 - (i + 0.5) * math.pi / h, math.hypot(x, y) or 1e-30
        sin, cos = math.sin(math.atan(rho)), math.cos(math.atan(rho))
        latitude = math.asin(cos * math.sin(phi) + y * sin * math.cos(phi) / rho)
        turn = math.atan2(x * sin, rho * math.cos(phi) * cos - y * math.sin(phi) * sin)
        assert rows[i, j, p, q] == round((math.pi / 2 - latitude) * h / math.pi - 0.5)
        assert cols[i, j, p, q] == (j + round(turn * w / (2 * math.pi))) % w


def test_a_table_cannot_be_changed_from_outside():
    rows = np.zeros((2, 2, 1, 1), np.int32)
    taps = lg.TapTable(rows, rows)
    rows += 1
    taps.rows[:] = 1
    assert not taps.rows.any()


def test_a_table_is_stored_under_its_public_name():
    taps = lg.TapTable.sphere(4, 6)
    assert pickle.loads(pickle.dumps(taps)) == copy.deepcopy(taps) == taps
    assert b"loopgrad.ops" not in pickle.dumps(taps)
