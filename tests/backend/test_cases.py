import mlx.core as mx
import pytest

from mlx_lattice.backend.cases import CASES
from mlx_lattice.backend.comparison import compare
from mlx_lattice.backend.route import Route
from tests.backend.agreement import agree_on_case


def test_every_kernel_has_a_case():
    kernels = {name for name, member in vars(Route).items() if callable(member)}
    # What `prepare` builds differs between routes, and is checked through `gather_gemm`.
    # So does the order that they prefer, which changes no result.
    assert kernels - {"describe", "prepare", "preferred_order"} == set(CASES)
    assert all(case.dtypes and case.sizes for case in CASES.values())


@pytest.mark.parametrize("route", ["cpu", "metal"], indirect=True)
@pytest.mark.parametrize(
    ("kernel", "dtype"), [(k, dtype) for k, case in CASES.items() for dtype in case.dtypes], ids=str
)
def test_each_route_agrees_with_the_reference(route, kernel, dtype):
    for sizes in CASES[kernel].sizes:
        agree_on_case(kernel, dtype, *sizes)


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([100.0, 1.005], [100.0, 1.0], True),
        ([100.0, 1.02], [100.0, 1.0], False),
        ([mx.nan, mx.inf, 0.0], [mx.nan, mx.inf, 0.0], True),
        ([mx.inf, 2.0], [mx.inf, 1.0], False),
        ([mx.nan], [1.0], False),
        ([1.0], [mx.nan], False),
        ([1e-9], [0.0], False),
        ([2**31 - 2], [2**31 - 1], False),
        ([1], [1.0], False),
        ([[1]], [1], False),
    ],
)
def test_what_counts_as_agreement(actual, expected, agrees):
    assert (compare([mx.array(actual)], [mx.array(expected)]).fault is None) == agrees
