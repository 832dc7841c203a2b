"""Opening pickles of version 1, which name classes and functions by files that have since moved.

Python asks the finder below only for a module that does not exist, so only such a pickle meets it.
"""

import functools
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from mlx_lattice.backend.mlx_internals import CallableArray
from mlx_lattice.core import field
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.layout import Handle, layout_for
from mlx_lattice.engine.points import Located

# The old files of each package, without their underscore. The package exports what they held.
_OLD_FILES = {
    "compat": "tensor",
    "compat.minkowski": "activations convolution enums kernels layers manager network "
    "normalization points pooling tensors",
    "compat.nn": "activations containers layers module",
    "compat.spconv": "tensor windows",
    "compat.torchsparse.nn": "modules",
    "compat.torchsparse.nn.functional": "conv",
    "convert": "kernels names state",
    "core": "layout points support",
    "core.relations": "kernel neighbors parts",
    "io": "cloud files predictions",
    "least_squares": "arrays bal cg damping direct files functions jacobian lie lm losses refusals "
    "solve tracked",
    "ops": "activations algebra construction norms positions selection",
    "segmentation": "architecture checkpoint data distributed features files inference labels "
    "metrics model plots scene settings step survey synthetic tiles training",
}
_OLD_MODULES = {
    f"mlx_lattice.{package}._{name}": f"mlx_lattice.{package}"
    for package, names in _OLD_FILES.items()
    for name in names.split()
}
# These also held parts that are not exported, so each leads to the file that took its place.
_OLD_MODULES |= {
    f"mlx_lattice.least_squares._{old}": f"mlx_lattice.least_squares.{new}"
    for old, new in {
        "bsr": "bsr",
        "g2o": "problems.g2o",
        "graph": "tracking.graph",
        "information": "errors",
        "lie_formulas": "lie.formulas",
        "parameter": "parameter",
        "text": "problems.text",
    }.items()
}
_NOT_EXPORTED = {
    "CallableArray": CallableArray,
    "Handle": Handle,
    "Located": Located,
    "Registry": SimpleNamespace(_insert=Identity.of_arrays),
    "_Maps": list,
    "layout_for": layout_for,
}


def _moved(package: str, name: str) -> Any:
    if name == "Context":
        return importlib.import_module("mlx_lattice.compat.tensor").Context
    if (package, name) == ("mlx_lattice.io", "Layout"):
        return importlib.import_module("mlx_lattice.io.table").Layout
    if name in _NOT_EXPORTED:
        return _NOT_EXPORTED[name]
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(package), "Lambda" if name == "_Call" else name)


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _OLD_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_moved, _OLD_MODULES[module.__name__])


sys.meta_path.append(_OldModules())
vars(field)["_Cloud"] = field.Cloud
