"""The manager that tensors may share without being given one."""

from mlx_lattice.compat.minkowski.enums import (
    MinkowskiAlgorithm,
    SparseTensorOperationMode,
    require_member,
)
from mlx_lattice.compat.minkowski.manager import CoordinateManager

__all__ = [
    "clear_global_coordinate_manager",
    "global_coordinate_manager",
    "set_global_coordinate_manager",
    "set_sparse_tensor_operation_mode",
    "sparse_tensor_operation_mode",
]


class _Global:
    mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Choose whether tensors that are given no manager share the global one.

    Args:
        operation_mode: ``SHARE_COORDINATE_MANAGER``, or ``SEPARATE_COORDINATE_MANAGER`` for a new
            manager each time.
    """
    require_member(operation_mode, SparseTensorOperationMode, "operation_mode")
    _Global.mode = operation_mode


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    """The mode that `set_sparse_tensor_operation_mode` chose."""
    return _Global.mode


def global_coordinate_manager() -> CoordinateManager | None:
    """The manager that tensors share in ``SHARE_COORDINATE_MANAGER`` mode."""
    return _Global.manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    """Replace the manager that tensors share in ``SHARE_COORDINATE_MANAGER`` mode.

    Args:
        coordinate_manager: The new manager. With None, the next tensor starts one.
    """
    _Global.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Drop the shared manager, so that the next tensor starts a new one."""
    _Global.manager = None


def default_manager(ndim: int, algorithm: MinkowskiAlgorithm | None) -> CoordinateManager:
    if _Global.mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(ndim, minkowski_algorithm=algorithm)
    _Global.manager = _Global.manager or CoordinateManager(ndim, minkowski_algorithm=algorithm)
    return _Global.manager
