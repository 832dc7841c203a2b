"""What cannot be traced is an error that names it."""

import operator
import warnings

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.least_squares import LM, SE2, SE3, Parameter, cat, jacobian, psjac

ONES = mx.ones((3, 7))
UNSUPPORTED = [
    ("reshape", lambda x: x.reshape(-1)),
    ("mean", lambda x: x.mean(axis=0)),
    (r"\.T", lambda x: x.T),
    ("/", lambda x: x / 2),
    ("/|MLX function", lambda x: ONES / x),
    ("__mod__", lambda x: x.tensor() % 2),
    (r"\*\*", lambda x: x**2),
    ("matmul", lambda x: ONES.T @ x),
    ("abs", abs),
    ("Comparison", lambda x: x > 0),
    ("Comparison", lambda x: x == 0),
    ("Iteration", list),
    ("slice", lambda x: x[:, :2]),
    ("slice", lambda x: x[1:]),
    ("Indexing", lambda x: x[0]),
    ("bool", lambda x: x[np.array([True, False, True])]),
    ("float", lambda x: x[np.array([0.0])]),
    ("assignment", lambda x: x.__setitem__(0, 1)),
    ("numpy.exp", np.exp),
    ("numpy.concatenate", lambda x: np.concatenate([x, x])),
    ("cat along axis 1", lambda x: cat([x, x], axis=1)),
    ("cat along axis -1", lambda x: cat([x, x], dim=-1)),
    ("Index 3, at position 1, is out of range", lambda x: x[[0, 3]]),
    ("Index -4", lambda x: x[mx.array([-4])]),
]


@pytest.mark.parametrize("kind", [mx.array, SE3])
@pytest.mark.parametrize(("name", "operation"), UNSUPPORTED)
def test_other_operations_are_named(kind, name, operation):
    tracked = Parameter(kind(ONES))[[0, 1, 2]]
    with pytest.raises((ValueError, TypeError), match=name):
        operation(tracked)


MLX_FUNCTIONS = {
    "unary": mx.sin,
    "first": lambda x: mx.maximum(x, 0),
    "second": lambda x: mx.add(ONES, x),
    "third": lambda x: mx.where(ONES > 0, 0, x),
    "in place": lambda x: operator.isub(mx.ones((3, 7)), x),
    "assignment": lambda x: operator.setitem(mx.ones((3, 7)), slice(None), x),
    "constructor": mx.array,
    "nested": lambda x: mx.array([x]),
    "reduction": mx.sum,
    "list": lambda x: mx.concatenate([x, x]),
    "compiled": mx.compile(lambda x: 2 * x),
    "closure": lambda x: psjac(lambda y: y * mx.sin(x))(x),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [mx.array, SE3])
@pytest.mark.parametrize("name", MLX_FUNCTIONS)
def test_an_mlx_function_never_makes_a_constant_of_a_tracked_value(kind, name):
    function, table = MLX_FUNCTIONS[name], Parameter(kind(ONES))
    function(ONES)
    for tracked in (table, table[[0, 1, 2]]):
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            function(tracked)


def test_an_error_of_mlx_comes_with_the_fix_and_the_line():
    with warnings.catch_warnings(record=True, action="always") as seen, pytest.raises(RuntimeError):
        mx.sin(Parameter(ONES))
    assert {each.filename for each in seen if "into a @psjac" in str(each.message)} == {__file__}


MIXERS = {
    "mean": lambda x: x - x.mean(axis=0),
    "weak": lambda x: x + 1e-3 * x.mean(),
    "roll": lambda x: mx.roll(x, 1, axis=0),
    "reverse": lambda x: x[::-1],
    "first": lambda x: x * x[0],
    "cumsum": lambda x: mx.cumsum(x, axis=0),
    "largest": lambda x: x / x.max(),
    "sum": lambda x: x.sum(axis=0),
    "scalar": lambda x: x.sum(),
    "difference": lambda x: x[1:] - x[:-1],
    "flatten": lambda x: x.reshape(-1),
    "transpose": lambda x: x.T,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [2, 3, 1000])
@pytest.mark.parametrize("name", MIXERS)
def test_a_function_that_mixes_factors_is_named(name, rows, dtype):
    @psjac
    def culprit(x):
        return MIXERS[name](x)

    table = Parameter(np.random.default_rng(0).normal(size=(rows, 3)).astype(dtype))
    with pytest.raises(ValueError, match="'culprit' mixes factors"):
        jacobian(culprit(table), [table])


@pytest.mark.parametrize("shift", [25, 50, 100, 150])
def test_a_shift_of_the_rows_is_found_whatever_its_length(shift):
    table = Parameter(np.ones((300, 1)))
    with pytest.raises(ValueError, match="mixes factors"):
        jacobian(psjac(lambda x: mx.roll(x, shift, axis=0))(table), [table])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_function_that_changed_since_its_call_is_refused(rows):
    table, gain = Parameter(np.ones((rows, 2))), 1.0
    residual = psjac(lambda x: gain * x)(table)
    gain = 5.0
    noisy = psjac(lambda x: x * mx.random.normal(x.shape))(table)
    for each in (residual, noisy):
        with pytest.raises(ValueError, match="another result when it ran again"):
            jacobian(each, [table])


def test_mixing_is_found_upstream_of_an_index_and_in_broadcasting():
    table, column = Parameter(np.ones((3, 2))), Parameter(np.ones(3))
    with pytest.raises(ValueError, match="mixes factors"):
        jacobian(psjac(MIXERS["mean"])(table)[[0, 0]], [table])
    with pytest.raises(ValueError, match=r"Operator \* mixes factors"):
        jacobian(column * np.ones((3, 1)), [column])
    with pytest.raises(ValueError, match="3 and 2 rows"):
        table + table[[0, 1]]


def test_the_solver_finds_mixing_that_has_no_slope_at_the_start():
    table = Parameter(np.zeros((3, 1)))
    optimizer = LM(lambda: psjac(lambda x: x + 0.01 * x.sum() ** 2 - 1)(table))
    optimizer.step()
    with pytest.raises(ValueError, match="mixes factors"):
        optimizer.step()


TABLE = Parameter(np.ones((2, 3), np.float32))
MISTAKES = [
    ("not an argument", lambda: psjac(lambda x: x + TABLE)(TABLE)),
    ("returned ndarray", lambda: psjac(lambda x: np.sin(np.array(x)))(TABLE)),
    ("not a tracked value", lambda: jacobian(mx.ones((2, 3)), [TABLE])),
    (r"parameters\[0\] is a Tracked", lambda: jacobian(TABLE, [TABLE[[0]]])),
    ("sjac=True", lambda: jacobian(TABLE, [Parameter(ONES, sjac=False)])),
    (r"\(2, 3\) and \(3, 7\)", lambda: cat([TABLE, ONES])),
    ("SE2 and SE3", lambda: cat([SE2(TABLE), SE3(ONES)])),
    ("compose SE2 with SE3", lambda: SE2(TABLE) @ SE3(ONES)),
    (r"group\.tensor\(\)", lambda: mx.ones(3) - SE2(TABLE)),
    ("7 numbers", lambda: SE3(TABLE)),
    ("6 numbers", lambda: SE3.Exp(ONES)),
    ("2 numbers", lambda: SE2(TABLE).Act(TABLE)),
    ("trim_SE3_grad", lambda: Parameter(TABLE, trim_SE3_grad=True)),
    (r"data\[None\]", lambda: Parameter(SE3.identity())),
    ("real numbers", lambda: Parameter([["a"]])),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_mistakes_are_explained(message, mistake):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: mx.array(np.sin(np.array(x)), x.dtype),
        lambda x: x * mx.array(np.array(x + 1), x.dtype),
        lambda x: x + mx.array(x.tolist(), x.dtype),
    ],
)
@pytest.mark.parametrize("rows", [1, 4])
def test_a_derivative_that_is_lost_on_the_host_is_refused(function, dtype, rows):
    table = Parameter(np.linspace(0.3, 1, 2 * rows, dtype=dtype).reshape(rows, 2))
    with pytest.raises(ValueError, match="through NumPy"):
        jacobian(psjac(function)(table), [table])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_looking_at_the_numbers_and_meant_constants_are_allowed(dtype):
    def looks(x):
        assert np.isfinite(np.array(x)).all()
        return mx.square(x)

    table = Parameter(np.array([[1], [2], [3]], dtype))
    for function in (looks, lambda x: 2 * x * mx.stop_gradient(x)):
        (J,) = jacobian(psjac(function)(table), [table])
        assert np.array(J.values).ravel().tolist() == [2, 4, 6]
