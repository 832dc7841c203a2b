"""The sparse tensor and the tensor field: PyTorch's features, on the rows of compat's tensor."""

import copy
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from mlx_lattice.compat import minkowski as compat
from mlx_lattice.compat.minkowski.base import MinkowskiTensor, Mode
from mlx_lattice.compat.minkowski.sharing import default_manager
from mlx_lattice.torch.adapter import Operand, Sparse, call, raised
from mlx_lattice.torch.minkowski.manager import adopt

__all__ = ["SparseTensor", "TensorField"]


def rows_of(target: Any) -> Any:
    """An argument whose features are not read, so that no gradient goes to it."""
    return target.hollow if isinstance(target, Tensor) else target


def _setting(name: str) -> Any:
    return property(lambda self: getattr(self.hollow, name))


def _of_features(name: str) -> Any:
    return property(lambda self: getattr(self._F, name))


def _of_rows(name: str) -> Callable[..., Any]:
    """A method that does not read the features."""

    def method(self: "Tensor", *args: Any, **kwargs: Any) -> Any:
        return call(getattr(self.hollow, name), args, kwargs, device=self.device)

    return method


def _method(name: str, *, is_linear: bool = True) -> Callable[..., Any]:
    """A method that reads the features of this tensor, and only the rows of any other."""

    def method(self: "Tensor", *args: Any, **kwargs: Any) -> Any:
        others = {key: rows_of(value) for key, value in kwargs.items()}
        arguments = self, *map(rows_of, args)
        return call(getattr(self.counterpart, name), arguments, others, is_linear=is_linear)

    return method


def _arithmetic(name: str) -> tuple[Any, Any, Any]:
    apply, update = getattr(operator, name), getattr(operator, f"i{name}")

    def plain(self: "Tensor", other: Any) -> Any:
        if isinstance(other, Tensor) and not self.hollow.has_key_of(other.hollow):
            return call(apply, (self, other), is_linear=name in ("add", "sub"))
        return self.replace_feature(apply(self._F, getattr(other, "F", other)))

    def reflected(self: "Tensor", other: Any) -> Any:
        return self.replace_feature(apply(other, self._F))

    def in_place(self: "Tensor", other: Any) -> Any:
        if isinstance(other, Tensor):
            self.hollow.require_key([other.hollow], "An in-place operation")
        self._F = update(self._F, getattr(other, "F", other))
        return self

    return plain, reflected, in_place


class Tensor(Sparse):
    """What a sparse tensor and a field share.

    Attributes:
        hollow: The tensor of `mlx_lattice.compat` that has these rows, and no channels.
    """

    counterpart: ClassVar[Any]
    hollow: Any
    _F: torch.Tensor
    _C: torch.Tensor | None = None

    def _build(
        self,
        features: torch.Tensor,
        coordinates: Any,
        manager: Any,
        requires_grad: bool | None,
        device: Any,
        **options: Any,
    ) -> None:
        if not isinstance(features, torch.Tensor):
            raise ValueError(f"features is a {type(features).__name__}; pass a torch.Tensor.")
        # The backward pass builds the tensor again, and must not start another global manager.
        if manager is None and getattr(coordinates, "ndim", None) == 2:
            manager = default_manager(coordinates.shape[1] - 1, None)
        values = Operand(features if device is None else features.to(device))
        options["coordinate_manager"] = manager
        is_linear = options["quantization_mode"] is not Mode.MAX_POOL
        built = call(self.counterpart, (values, coordinates), options, is_linear=is_linear)
        vars(self).update(vars(built))
        if requires_grad is not None:
            self._F = self._F.requires_grad_() if requires_grad else self._F.detach()

    def operand(self) -> Operand:
        return Operand(self._F, self.hollow.replace_feature)

    def replace_feature(self, feature: torch.Tensor) -> Self:
        """The same rows with other features."""
        other = copy.copy(self)
        other._F = feature
        return other

    def _attribute(self, name: str) -> Any:
        return call(operator.attrgetter(name), [self.hollow], device=self.device)

    @property
    def F(self) -> torch.Tensor:
        return self._F

    @F.setter
    def F(self, features: torch.Tensor) -> None:
        self._F = features

    @property
    def C(self) -> torch.Tensor:
        if self._C is None or self._C.device != self.device:
            self._C = self._attribute("C")
        return self._C

    features, coordinates = F, C

    coordinate_manager = _manager = _setting("coordinate_manager")
    coordinate_key = _setting("coordinate_key")
    quantization_mode = _setting("quantization_mode")
    tensor_stride = _setting("tensor_stride")
    D = dimension = _D = _setting("D")
    shape, size = _of_features("shape"), _of_features("size")
    dtype, device = _of_features("dtype"), _of_features("device")
    requires_grad, get_device = _of_features("requires_grad"), _of_features("get_device")

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("truediv")

    def __neg__(self) -> Self:
        return self.replace_feature(-self._F)

    def __pow__(self, exponent: Any) -> Self:
        return self.replace_feature(self._F**exponent)

    def __len__(self) -> int:
        return len(self._F)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={self._F!r}, {self.coordinate_key!r})"

    def _changed(self, features: torch.Tensor) -> Self:
        self._F = features
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self._changed(self._F.requires_grad_(requires_grad))

    def detach(self) -> Self:
        return self._changed(self._F.detach())

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self.replace_feature(self._F.to(*args, **kwargs))

    def cpu(self) -> Self:
        return self.to("cpu")

    def half(self) -> Self:
        return self._changed(self._F.half())

    def double(self) -> Self:
        return self._changed(self._F.double())

    def float(self) -> Self:
        return self._changed(self._F.float())

    @property
    def decomposition_permutations(self) -> list[torch.Tensor]:
        return [rows.long() for rows in self._attribute("decomposition_permutations")]

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], ...]:
        return self.decomposed_coordinates, self.decomposed_features

    coordinates_at = _of_rows("coordinates_at")
    features_at = _method("features_at")
    coordinates_and_features_at = _method("coordinates_and_features_at")


class SparseTensor(Tensor):
    """A batch of voxels; see `mlx_lattice.compat.minkowski.SparseTensor`."""

    counterpart = compat.SparseTensor

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: Any = None,
        coordinate_manager: Any = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        self._build(
            *(features, coordinates, coordinate_manager, requires_grad, device),
            tensor_stride=tensor_stride,
            coordinate_map_key=coordinate_map_key,
            quantization_mode=quantization_mode,
        )

    coordinate_map_key = _setting("coordinate_map_key")
    unique_index = property(lambda self: self._attribute("unique_index").long())
    inverse_mapping = property(lambda self: self._attribute("inverse_mapping").long())

    slice = _method("slice")
    interpolate = _method("interpolate")
    features_at_coordinates = _method("features_at_coordinates")
    dense = _method("dense")

    def cat_slice(self, X: Tensor) -> "TensorField":
        return call(compat.SparseTensor.cat_slice, (self, X), is_linear=True)


class TensorField(Tensor):
    """Points at float positions; see `mlx_lattice.compat.minkowski.TensorField`."""

    counterpart = compat.TensorField

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: Any = None,
        coordinate_manager: Any = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        self._build(
            *(features, coordinates, coordinate_manager, requires_grad, device),
            tensor_stride=tensor_stride,
            coordinate_field_map_key=coordinate_field_map_key,
            quantization_mode=quantization_mode,
        )

    coordinate_field_map_key = _setting("coordinate_field_map_key")

    sparse = _method("sparse", is_linear=False)
    splat = _method("splat")

    def inverse_mapping(self, sparse_tensor_map_key: Any) -> torch.Tensor:
        return _of_rows("inverse_mapping")(self, sparse_tensor_map_key).long()


@raised.register
def _(hollow: MinkowskiTensor, features: torch.Tensor, source: Any) -> Tensor:
    result = object.__new__(TensorField if isinstance(hollow, compat.TensorField) else SparseTensor)
    result.hollow, result._F = hollow, features
    adopt(hollow.coordinate_manager, features.device)
    return result
