"""Values that remember how they were computed from parameters."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import HollowArray, mixed
from mlx_lattice.least_squares.arrays import alias, cast, stream_for, to_mlx
from mlx_lattice.least_squares.errors import unsupported
from mlx_lattice.least_squares.pickling import Pickled
from mlx_lattice.least_squares.tracking import graph

_UFUNCS = {"add": "+", "subtract": "-", "multiply": "*"}
_OPERATORS = {sign: name for name, sign in _UFUNCS.items()}
_NUMPY_READERS = "shape", "ndim", "size", "allclose", "isclose", "array_equal", "isfinite", "isnan"


def refusal(operation: str) -> Callable[..., NoReturn]:
    """A method that raises an error which names ``operation``."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise unsupported(operation)

    return refuse


def _placed(name: str) -> Callable[..., mx.array]:
    """MLX's function of that name, on the stream that its operands need."""

    def function(*operands: Any) -> mx.array:
        dtypes = (x.dtype for x in operands if isinstance(x, mx.array))
        return getattr(mx, name)(*operands, stream=stream_for(*dtypes))

    return function


def _untracked_only(operation: str, name: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(is_tracked(operand) for operand in operands):
            raise unsupported(operation)
        return combine(_placed(name), operation, *operands)

    return method


def _operator_pair(sign: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda x, y: _arithmetic(sign, x, y), lambda x, y: _arithmetic(sign, y, x)


class Operand(Pickled):
    """What tracked values and Lie groups share: array properties and ``+``, ``-``, ``*``."""

    def tensor(self) -> Any:
        """The stored numbers without a Lie type, still tracked if this value is."""
        raise NotImplementedError

    def detach(self) -> mx.array:
        """The stored numbers as a plain MLX array, which is a constant to `jacobian`."""
        stored = self.tensor()
        return alias(stored._node.value if isinstance(stored, Tracked) else stored)

    def numpy(self) -> np.ndarray:
        """A NumPy copy of the stored numbers."""
        return np.array(self.detach())

    def tolist(self) -> Any:
        """The stored numbers as nested lists."""
        return self.detach().tolist()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stored numbers."""
        return tuple(self.detach().shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> mx.Dtype:
        """float32 or float64."""
        return self.detach().dtype

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return len(self) > 0

    def __len__(self) -> int:
        return len(self.detach())

    def __repr__(self) -> str:
        return f"{type(self).__name__.lstrip('_')}({self.numpy()!r})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.numpy(), dtype=dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc.__name__ in _UFUNCS and method == "__call__" and not options:
            return _arithmetic(_UFUNCS[ufunc.__name__], *operands)
        return _call_numpy(getattr(ufunc, method), ufunc.__name__, operands, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call_numpy(function, function.__name__, args, kwargs)

    def __neg__(self) -> Any:
        return _arithmetic("*", self, -1)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, int | float | mx.array | np.ndarray) and not is_tracked(other):
            return _untracked_only("Comparison (==)", "equal")(self, other)
        return self is other

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else ~equal

    __hash__ = object.__hash__
    __add__, __radd__ = _operator_pair("+")
    __sub__, __rsub__ = _operator_pair("-")
    __mul__, __rmul__ = _operator_pair("*")
    __truediv__ = _untracked_only("Division (/, truediv)", "divide")
    __pow__ = _untracked_only("Power (**, pow)", "power")
    __abs__ = _untracked_only("abs()", "abs")
    __lt__ = _untracked_only("Comparison (<)", "less")
    __le__ = _untracked_only("Comparison (<=)", "less_equal")
    __gt__ = _untracked_only("Comparison (>)", "greater")
    __ge__ = _untracked_only("Comparison (>=)", "greater_equal")
    __setitem__ = refusal("Item assignment (setitem)")


class Tracked(mixed(Operand, HollowArray)):  # type: ignore[misc]
    """An array computed from parameters, which `jacobian` can differentiate.

    It comes from a `Parameter`, and has one row for each factor or block. It supports indexing by
    an integer array, ``+``, ``-``, ``*``, `cat`, `psjac` functions and the Lie operations. Anything
    else raises an error, also an MLX function: `detach` gives the numbers as a constant.
    """

    # The class, such as se3, that names the group whose tangent vectors these are.
    _algebra: Any = None

    def __init__(self, node: graph.Node, algebra: Any = None) -> None:
        self._recorded = node
        self._algebra = algebra

    @property
    def _node(self) -> graph.Node:
        return self._recorded

    def _lie_type(self) -> Any:
        return self._algebra

    def tensor(self) -> "Tracked":
        """The same value without a Lie type, still tracked."""
        return Tracked(self._node)

    def Exp(self) -> Any:
        """The group element of a tangent vector that came from ``Log`` or from ``se3(...)``."""
        if self._algebra is None:
            raise ValueError("Exp needs to know the group: write SE3.Exp(x), SO3.Exp(x) or so.")
        return self._algebra.group.Exp(self)

    def __getitem__(self, key: Any) -> "Tracked":
        return Tracked(graph.index(self._node, _row_indices(key)), self._algebra)

    def __getattribute__(self, name: str) -> Any:
        if name not in _ARRAY_MEMBERS:
            return super().__getattribute__(name)
        if name in ("size", "itemsize", "nbytes"):
            return getattr(self.detach(), name)
        if isinstance(getattr(mx.array, name), property):
            raise unsupported(f".{name}")
        return refusal(f".{name}()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        error = unsupported("This MLX function or in-place operator")
        # MLX discards this error and raises one that does not name the fix.
        warnings.warn(str(error), RuntimeWarning, stacklevel=2)
        raise error

    __iadd__, __isub__, __imul__ = Operand.__add__, Operand.__sub__, Operand.__mul__
    __iter__ = refusal("Iteration")
    __rtruediv__ = refusal("Division (/, truediv)")
    __rpow__ = refusal("Power (**, pow)")
    __matmul__ = __rmatmul__ = refusal("Matrix multiplication (@, matmul)")


# What only mx.array provides would look for numbers that a tracked value does not give it.
_ARRAY_MEMBERS = {
    name
    for name, member in vars(mx.array).items()
    if inspect.getattr_static(Tracked, name) is member and name != "__new__"
}
# Python looks operators up on the class, past __getattribute__.
for _name in _ARRAY_MEMBERS:
    if _name.startswith("__"):
        setattr(Tracked, _name, refusal(_name))


def is_tracked(value: Any) -> bool:
    """Whether ``value`` was computed from a parameter, whatever its Lie type."""
    return isinstance(value, Operand) and isinstance(value.tensor(), Tracked)


def untyped(value: Any) -> Tracked | mx.array:
    """Any operand as a tracked value or an MLX array."""
    return value.tensor() if isinstance(value, Operand) else to_mlx(value)


def constant_like(array: mx.array, dtype: mx.Dtype) -> mx.array:
    """Real constants take the precision of the parameters that they meet."""
    return cast(array, dtype) if mx.issubdtype(array.dtype, mx.floating) else array


def combine(function: Callable[..., mx.array], name: str, *operands: Any) -> Any:
    """Apply one of our own row-wise functions, and record it if an operand is tracked."""
    values = [x if isinstance(x, int | float) else untyped(x) for x in operands]
    nodes = [x._node for x in values if isinstance(x, Tracked)]
    if not nodes:
        return function(*values)
    dtype = graph.dtype_among(nodes)
    values = [
        x if isinstance(x, int | float | Tracked) else constant_like(x, dtype) for x in values
    ]

    def of_tracked(*arrays: mx.array) -> mx.array:
        given = iter(arrays)
        return function(*(next(given) if isinstance(x, Tracked) else x for x in values))

    return Tracked(graph.apply(of_tracked, nodes, name, elementwise=True))


def _arithmetic(sign: str, left: Any, right: Any) -> Any:
    left, right = (x.item() if isinstance(x, np.generic) else x for x in (left, right))
    return combine(_placed(_OPERATORS[sign]), f"Operator {sign}", left, right)


def _row_indices(key: Any) -> np.ndarray:
    rows, *rest = key if isinstance(key, tuple) and key else (key,)
    whole = (part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in rest)
    if isinstance(rows, mx.array | np.ndarray | list | range) and all(whole):
        indices = np.asarray(rows)
        if indices.ndim and (indices.dtype.kind in "iu" or not indices.size):
            return indices
        described = f"an array of {indices.dtype} with shape {indices.shape}"
    else:
        described = repr(key) if len(repr(key)) < 60 else "several axes"
    raise unsupported(
        f"Indexing or slicing (getitem) by {described}, not by an integer array of rows,"
    )


def _call_numpy(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    def read(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(read(each) for each in value)
        if is_tracked(value) and name not in _NUMPY_READERS:
            raise unsupported(f"numpy.{name}()")
        return value.numpy() if isinstance(value, Operand) else value

    return function(*read(args), **{key: read(value) for key, value in kwargs.items()})
