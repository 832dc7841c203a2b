"""Answering imports of the three libraries with our own modules."""

import functools
import importlib
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from mlx_lattice._util.extras import require

_STAND_INS = Path(__file__).with_name("stand_ins")
_MINKOWSKI_FILES = (
    "Broadcast Common CoordinateManager KernelGenerator Nonlinearity Normalization Ops Pooling "
    "SparseTensor Tensor TensorField Convolution ChannelwiseConvolution Interpolation Network "
    "Pruning Union"
)

# For each module of a library, the module of ours whose names it has. A colon picks some of them.
_LIBRARIES = {
    "spconv": {
        "": "torch.spconv: ConvAlgo __version__",
        "constants": "compat.spconv.constants",
        "core": "torch.spconv: ConvAlgo",
        "utils": "torch.spconv.voxels",
        "pytorch": "torch.spconv",
        "pytorch.conv": "torch.spconv.conv",
        "pytorch.core": "torch.spconv.core",
        "pytorch.functional": "torch.spconv.functional",
        "pytorch.identity": "torch.spconv: Identity",
        "pytorch.modules": "torch.spconv.modules",
        "pytorch.ops": "torch.spconv: ConvAlgo",
        "pytorch.pool": "torch.spconv.pool",
        "pytorch.tables": "torch.spconv.tables",
        "pytorch.utils": "torch.spconv.utils",
    },
    # spconv's own dependency, which published code and pickled layers name.
    "cumm": {
        "": "torch.spconv.voxels:",
        "tensorview": "torch.spconv.voxels: Tensor from_numpy",
        "core_cc": "torch.spconv.voxels:",
        "core_cc.tensorview_bind": "torch.spconv.conv: Activation",
    },
    "MinkowskiEngine": {
        "": "torch.minkowski",
        **{f"Minkowski{name}": "torch.minkowski" for name in _MINKOWSKI_FILES.split()},
        "MinkowskiFunctional": "torch.minkowski.functional",
        **dict.fromkeys(
            ("utils", "utils.collation", "utils.init", "utils.quantization"),
            "torch.minkowski.utils",
        ),
        **dict.fromkeys(
            ("modules", "modules.resnet_block", "modules.senet_block"), "torch.minkowski.blocks"
        ),
    },
    "torchsparse": {
        "": "torch.torchsparse",
        "backend": "torch.torchsparse.points: GPUHashTable",
        "backends": "torch.torchsparse.settings",
        "operators": "torch.torchsparse: cat generative_add",
        "tensor": "torch.torchsparse.tensor",
        **{
            f"nn{name}": "torch.torchsparse.layers"
            for name in ("", ".modules", ".modules.conv", ".modules.norm", ".modules.activation")
        },
        **{
            f"nn.functional{name}": "torch.torchsparse.functional"
            for name in ("", ".conv", ".count", ".devoxelize", ".hash", ".query", ".voxelize")
        },
        "nn.functional.conv_config": "compat.torchsparse.nn.functional.conv_config",
        "nn.functional.conv.conv_config": "compat.torchsparse.nn.functional.conv_config",
        "nn.utils": "torch.torchsparse.functional: fapply get_kernel_offsets",
        **dict.fromkeys(("utils", "utils.collate", "utils.quantize"), "torch.torchsparse.utils"),
        "utils.tensor_cache": "torch.torchsparse.tensor: TensorCache",
    },
}

# The names that older code first trips over.
_OLDER_RELEASES = {
    "spconv": (
        "spconv 1",
        "SparseConvTensor SparseModule SparseSequential SparseConv3d SubMConv3d conv modules ops "
        "utils.VoxelGenerator utils.VoxelGeneratorV2",
    ),
    "torchsparse": (
        "TorchSparse 2.0 or earlier",
        "PointTensor point_tensor sparse_tensor utils.helpers utils.kernel_region",
    ),
}


def lacking(name: str) -> str:
    library, _, inside = name.partition(".")
    release, names = _OLDER_RELEASES.get(library, ("", ""))
    reason = f", which is from {release}" if inside in names.split() else ""
    return (
        f"mlx-lattice stands in for {library} here, and does not provide {name}{reason}. "
        f"The page 'Running PyTorch models' of its documentation lists what it does."
    )


def _refuse_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(lacking(f"{module}.{name}"))


class _StandIn(ModuleType):
    """One module of a library."""

    def __init__(self, name: str, source: str) -> None:
        super().__init__(name)
        path, is_picked, picked = source.partition(":")
        ours = importlib.import_module(f"mlx_lattice.{path}")
        names = picked.split() if is_picked else ours.__all__
        vars(self).update(
            {each: getattr(ours, each) for each in names},
            __all__=[each for each in names if not each.startswith("_")],
            __doc__=ours.__doc__,
            __file__=ours.__file__,
            __getattr__=functools.partial(_refuse_attribute, name),
            __path__=[],
            __spec__=ModuleSpec(name, None, origin=ours.__file__, is_package=True),
        )


class _Finder(MetaPathFinder):
    """Comes before an installed library, whatever is done to ``sys.path`` later."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        library, _, inside = fullname.partition(".")
        if not inside and library in _LIBRARIES:
            return importlib.util.spec_from_file_location(library, _STAND_INS / f"{library}.py")
        if isinstance(sys.modules.get(library), _StandIn):
            # Without a name, the error also survives `from library import name`.
            raise ModuleNotFoundError(lacking(fullname))
        return None


def _find_first() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def stand_in(library: str) -> None:
    """Put all the modules of ``library`` in ``sys.modules``. Any other name does nothing."""
    if library not in _LIBRARIES:
        return
    _find_first()
    modules: dict[str, ModuleType] = {}
    for inside, source in _LIBRARIES[library].items():
        name = f"{library}.{inside}" if inside else library
        modules[name] = _StandIn(name, source)
        parent, _, child = name.rpartition(".")
        # MinkowskiEngine has files that are named after a class, and the class comes first.
        if parent:
            vars(modules[parent]).setdefault(child, modules[name])
    sys.modules.update(modules)


def install() -> None:
    """Make ``import spconv``, ``MinkowskiEngine`` and ``torchsparse`` give our PyTorch modules.

    It takes precedence over an installed library, in this process and in those that
    ``multiprocessing`` starts from it. Calling it again does nothing.

    Raises:
        ImportError: PyTorch is not installed.
        RuntimeError: One of the real libraries has been imported already.
    """
    require("torch", extra="torch")
    for library in _LIBRARIES.keys() - {"cumm"}:
        if not isinstance(sys.modules.get(library), _StandIn | None):
            raise RuntimeError(
                f"The real {library} has been imported already, and its classes cannot be "
                f"replaced. Call mlx_lattice.torch.install() before importing it, or run the "
                f"program as `python -m mlx_lattice.torch script.py`."
            )
    _find_first()
    if str(_STAND_INS) not in sys.path:
        # The first entry is the script's folder, which programs count on finding there.
        sys.path.insert(1, str(_STAND_INS))
