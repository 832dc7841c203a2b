"""Holding the route in use to the reference, more tightly than `doctor` holds a user's GPU."""

import mlx.core as mx

from mlx_lattice.backend import current_route, reference
from mlx_lattice.backend.cases import solve
from mlx_lattice.backend.comparison import compare, evaluated

TOLERANCES = {mx.float32: 2e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}


def assert_close(actual, expected, slack=1):
    tolerances = {dtype: slack * tolerance for dtype, tolerance in TOLERANCES.items()}
    fault = compare(evaluated([actual]), evaluated([expected]), tolerances).fault
    assert fault is None, fault


def agree(kernel, *arguments):
    """Assert that one kernel gives what the reference does, and return it."""
    actual = getattr(current_route(), kernel)(*arguments)
    with mx.stream(mx.cpu):
        assert_close(actual, getattr(reference.ROUTE, kernel)(*arguments))
    return actual


def agree_on_case(kernel, dtype, *sizes, **named):
    """`agree` on the kernel's case, at these sizes."""
    assert solve(lambda *arguments: agree(kernel, *arguments), kernel, dtype, *sizes, **named)
