"""MinkowskiEngine's enumerations."""

from enum import Enum

__all__ = [
    "ConvolutionMode",
    "CoordinateMapType",
    "GPUMemoryAllocatorType",
    "MinkowskiAlgorithm",
    "PoolingMode",
    "RegionType",
    "SparseTensorOperationMode",
    "SparseTensorQuantizationMode",
]


class SparseTensorQuantizationMode(Enum):
    """How rows of one voxel merge. ``RANDOM_SUBSAMPLE`` keeps the first."""

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(Enum):
    """Whether a tensor that is given no manager gets a new one, or the global one."""

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class RegionType(Enum):
    """The shape of a kernel."""

    HYPER_CUBE = HYPERCUBE = 0
    HYPER_CROSS = HYPERCROSS = 1
    CUSTOM = 2


class ConvolutionMode(Enum):
    """Accepted, with no effect on results."""

    DEFAULT = 0
    DIRECT_GEMM = 1
    COPY_GEMM = 2


class MinkowskiAlgorithm(Enum):
    """Accepted, with no effect on results."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class CoordinateMapType(Enum):
    """Accepted, with no effect on results."""

    CPU = 0
    CUDA = 1


class GPUMemoryAllocatorType(Enum):
    """Accepted, with no effect on results."""

    PYTORCH = 0
    CUDA = 1


class PoolingMode(Enum):
    """A reduction. The global modes that differ only in their ending give the same result."""

    LOCAL_SUM_POOLING = 0
    LOCAL_AVG_POOLING = 1
    LOCAL_MAX_POOLING = 2
    GLOBAL_SUM_POOLING_DEFAULT = 3
    GLOBAL_AVG_POOLING_DEFAULT = 4
    GLOBAL_MAX_POOLING_DEFAULT = 5
    GLOBAL_SUM_POOLING_KERNEL = 6
    GLOBAL_AVG_POOLING_KERNEL = 7
    GLOBAL_MAX_POOLING_KERNEL = 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


def require_member(value: object, kind: type[Enum], name: str) -> None:
    if not isinstance(value, kind):
        members = ", ".join(member.name for member in kind)
        raise ValueError(f"{name} is {value!r}; pass a {kind.__name__}: {members}.")
