import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import ops
from mlx_lattice.backend.primitives import morton
from tests.ops.clouds import random_rows

ORDERS = ["z", "z-trans", "hilbert", "hilbert-trans"]
# The codes that Pointcept gives these rows at depth 12.
ROWS = [[0, 1, 0, 0], [0, 5, 2, 7], [8, 3097, 1200, 449], [300, 77, 4095, 2048]]
CODES = {
    "z": [4, 349, 590581426181, 20644068142486],
    "z-trans": [2, 235, 573405815811, 20663701753254],
    "hilbert": [1, 406, 616349295106, 20637010810026],
    "hilbert-trans": [7, 178, 580757808048, 20675971552398],
}


@pytest.mark.parametrize("order", ORDERS)
def test_codes_are_pointcepts(order):
    codes = ops.serialization_codes(mx.array(ROWS), order)
    assert codes.dtype == mx.int64 and codes.tolist() == CODES[order]


@pytest.mark.parametrize("order", ["hilbert", "hilbert-trans"])
@pytest.mark.parametrize(("ndim", "side"), [(1, 32), (2, 32), (3, 8), (4, 4)])
def test_the_hilbert_curve_steps_to_a_neighbour(order, ndim, side):
    coords = mx.array(np.argwhere(np.ones((1, *[side] * ndim))))
    path = ops.serialize(coords, order).coords
    assert (np.abs(np.diff(path, axis=0)).sum(axis=1) == 1).all()
    assert ops.serialization_codes(path, order).tolist() == list(range(side**ndim))


@pytest.mark.parametrize("order", ORDERS)
def test_a_shifted_code_is_the_parents(order):
    rows = np.abs(random_rows(50, extent=1000, batches=3000))
    fine, coarse = (
        ops.serialization_codes(mx.array(a), order) for a in (rows, rows >> [0, 1, 1, 1])
    )
    assert mx.array_equal(fine >> 3, coarse)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("extent", [1, 3, 700, 2**31])
def test_sorting_is_stable_for_any_values_and_batch(order, extent, monkeypatch):
    rows = random_rows(200, extent=extent, batches=40, distinct=False) + np.int32([-2, 0, 0, 0])
    result = ops.serialize(mx.array(rows), order)
    assert result.coords.tolist() == rows[np.array(result.order)].tolist()
    assert result.inverse_rows.tolist() == np.argsort(result.order).tolist()
    # The top 16 bits of each axis already tell the far rows apart.
    moved = rows.astype(np.int64) - rows.min(axis=0)
    moved[:, 1:] >>= 16 * (extent == 2**31)
    codes = ops.serialization_codes(mx.array(moved), order)
    assert result.order.tolist() == np.argsort(codes, kind="stable").tolist()
    # Traced rows cannot be measured.
    monkeypatch.setattr(morton, "read_back", lambda _: None)
    assert mx.array_equal(ops.serialize(mx.array(rows), order).order, result.order)


def test_no_rows_and_one_cell():
    none, origin = mx.zeros((0, 4), mx.int32), mx.array([[9, 0, 0, 0]])
    assert ops.serialize(none, "hilbert").order.tolist() == []
    assert ops.serialization_codes(none, "hilbert").tolist() == []
    assert ops.serialization_codes(origin, "hilbert").tolist() == [9]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ([0, -1, 0, 0], {}, "row 0 is .* range"),
        ([0, 8, 0, 0], {"depth": 3}, r"coordinate < 2\*\*3"),
        ([8, 2**19, 0, 0], {}, "batch < 8"),
        ([0, 2**21, 0, 0], {}, "sort with serialize"),
        ([0, 0, 0, 0], {"depth": 22}, "depth is 22"),
        ([0, 0, 0, 0], {"order": "peano"}, "order must be one of"),
    ],
)
def test_codes_refuse_what_would_collide(row, options, message):
    with pytest.raises(ValueError, match=message):
        ops.serialization_codes(mx.array([row]), **options)
