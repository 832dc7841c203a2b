"""What the three libraries' tensors share: a native tensor in a box that can be refilled."""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import GeneratorType
from typing import TYPE_CHECKING, Any, Self

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.backend.mlx_internals import Constant
from mlx_lattice.compat.arrays import as_array, cast, dtype_among
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.engine.joins import BINARY_OPS, BinaryOp


class Context(Constant):
    """A tensor's metadata. ``mx.compile`` traces again whenever ``identity`` differs."""

    def __new__(cls, identity: Hashable, /, **fields: Any) -> Self:
        context = super().__new__(cls, hash(identity))
        vars(context).update(fields)
        return context

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _is_rebuilt(args: tuple[Any, ...]) -> bool:
    parts = args[0] if len(args) == 1 else None
    return isinstance(parts, GeneratorType) or (
        type(parts) is list and len(parts) == 2 and isinstance(parts[0], Context)
    )


class Tensor(tuple):
    """Holds ``[context, payload]``. The payload is a native tensor, or else plain features.

    MLX's transforms rebuild it as ``cls(parts)``, and dicts such as addict's as ``cls(generator)``.
    The list gives the in-place operations that ported code expects.
    """

    _fields = ("parts",)
    __array_ufunc__ = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        parts = args[0] if _is_rebuilt(args) else [None, None]
        return tuple.__new__(cls, parts if isinstance(parts, GeneratorType) else (parts,))

    def __init_subclass__(cls) -> None:
        initialize = cls.__init__

        @functools.wraps(initialize)
        def unless_rebuilt(self: Tensor, *args: Any, **kwargs: Any) -> None:
            if not _is_rebuilt(args):
                initialize(self, *args, **kwargs)

        cls.__init__ = unless_rebuilt  # type: ignore[method-assign, assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        parts = (int(self._context), vars(self._context), self.payload)
        return type(self).unpickle, parts, vars(self)

    @classmethod
    def unpickle(cls, identity: int, fields: dict[str, Any], payload: Any) -> Self:
        """What a pickle of this tensor calls."""
        return cls._of(Context(identity, **fields), payload)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.payload.shape[0]

    def __mul__(self, other: Any) -> Any:
        raise TypeError(f"A {type(self).__name__} has no '*'; multiply its features.")

    __rmul__ = __mul__
    __hash__ = object.__hash__

    @property
    def _context(self) -> Context:
        return self[0][0]

    @property
    def payload(self) -> Any:
        """What the tensor holds: a native tensor, or features that have no coordinates yet."""
        return self[0][1]

    @classmethod
    def _of(cls, context: Context, payload: Any) -> Self:
        return tuple.__new__(cls, ([context, payload],))

    def _fill(self, context: Context, payload: Any) -> Self:
        self[0][:] = context, payload
        return self

    def _become(self, other: "Tensor") -> Self:
        return self._fill(other._context, other.payload)

    @property
    def native(self) -> SparseTensor:
        """The same rows as an `mlx_lattice.SparseTensor`, for our own layers and functions."""
        return self.payload

    @property
    def _features(self) -> mx.array:
        return self.payload.feats if isinstance(self.payload, SparseTensor) else self.payload

    def _with_features(self, features: Any) -> Self:
        values = as_array(features, "features")
        if isinstance(self.payload, SparseTensor):
            return self._of(self._context, ops.replace_feature(self.payload, values))
        return self._of(self._context, values)

    def replace_feature(self, feature: Any) -> Self:
        """The same rows with other features."""
        return self._with_features(feature)

    def _mapped(self, function: Callable[..., Any], *others: "Tensor") -> Self:
        """A function of native tensors or of plain features, which keeps the rows."""
        tensors: list[Tensor] = [self, *others]
        if not all(isinstance(x.payload, SparseTensor) for x in tensors):
            return self._with_features(function(*(x._features for x in tensors)))
        return self._of(self._context, function(*(x.native for x in tensors)))

    def _shares_rows(self, other: "Tensor") -> bool:
        both = (self.payload, other.payload)
        return all(isinstance(x, SparseTensor) for x in both) and both[0].same_coords(both[1])

    def _require_rows(self, others: Sequence["Tensor"]) -> None:
        if any(len(other) != len(self) for other in others):
            raise ValueError(
                f"The tensors have {[len(x) for x in (self, *others)]} rows; they are combined row "
                f"by row, so they need the same coordinates."
            )

    def _row_by_row(self, other: Any, op: BinaryOp, *, reflected: bool = False) -> Self:
        """Arithmetic with a number, an array, or a tensor that has the same rows."""
        if isinstance(other, Tensor):
            self._require_rows([other])
            if self._shares_rows(other) and self.payload.shape == other.payload.shape:
                combine = functools.partial(ops.sparse_binary_op, op=op)
                return self._mapped(combine, other)
            other = other._features
        elif not isinstance(other, int | float):
            other = as_array(other, "The other operand")
        sides = (other, self._features) if reflected else (self._features, other)
        return self._with_features(BINARY_OPS[op](*sides))

    def _beside(self, others: Sequence["Tensor"]) -> Self:
        """The channels of this tensor, and then those of others that have the same rows."""
        self._require_rows(others)
        if all(map(self._shares_rows, others)) and others:
            return self._mapped(lambda *tensors: ops.cat(tensors), *others)
        parts = [self._features, *(x._features for x in others)]
        return self._with_features(mx.concatenate(parts, axis=1))

    def _cast(self, dtype: mx.Dtype) -> Self:
        if dtype == self.payload.dtype:
            return self._of(self._context, self.payload)
        return self._with_features(cast(self._features, dtype))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The tensor with its features in the dtype given. A device has no effect."""
        return self._cast(dtype_among(*args, *kwargs.values()) or self.payload.dtype)

    def cuda(self, device: Any = None) -> Self:
        """The tensor itself: MLX arrays are not tied to a device."""
        return self

    def cpu(self) -> Self:
        """The tensor itself: MLX arrays are not tied to a device."""
        return self

    def detach(self) -> Self:
        """Stop gradients at the features, in place."""
        return self._become(self._with_features(mx.stop_gradient(self._features)))

    def half(self) -> Self:
        """Cast the features to float16, in place."""
        return self._become(self._cast(mx.float16))

    def double(self) -> Self:
        """Cast the features to float64, in place."""
        return self._become(self._cast(mx.float64))

    def float(self) -> Self:
        """Cast the features to float32, in place."""
        return self._become(self._cast(mx.float32))


def require_kind(value: Any, kind: type, name: str = "input") -> None:
    if not isinstance(value, kind):
        library = kind.__module__.rpartition(".")[0]
        raise ValueError(
            f"{name} is a {type(value).__module__}.{type(value).__name__}; pass a "
            f"{kind.__name__} of {library}."
        )
