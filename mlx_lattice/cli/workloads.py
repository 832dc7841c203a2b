"""What `mlx-lattice bench` times."""

import contextlib
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend.cases import cube_map
from mlx_lattice.backend.metal import tiles
from mlx_lattice.backend.primitives.products import weight_gradient
from mlx_lattice.core import SparseTensor, quantize_weight
from mlx_lattice.models import MinkUNet18
from mlx_lattice.ops import subm_conv3d

_THICKNESS = 1.25
_TAPS = 27
_INPUTS, _CLASSES = 4, 20


class Shell:
    """The cells of a ``side``³ grid within 1.25 of the inscribed sphere, inside it, shuffled.

    A rough shell lacks a quarter of them. Its rows' taps are then as varied as a LiDAR sweep's.
    """

    def __init__(self, side: int, rough: bool = False) -> None:
        squares = (np.arange(side) + 0.5 - side / 2) ** 2
        plane = squares[:, None] + squares
        inner, outer = (side / 2 - _THICKNESS) ** 2, (side / 2) ** 2
        cells = np.concatenate(
            [
                np.insert(np.argwhere((plane >= inner - x) & (plane <= outer - x)), 0, layer, 1)
                for layer, x in enumerate(squares)
            ]
        )
        shuffled = np.random.default_rng(0).permutation(cells)
        shuffled = shuffled[: len(cells) * 3 // 4] if rough else shuffled
        self.side, self.rough = side, rough
        self.voxels = len(shuffled)
        self.coords = mx.array(np.pad(shuffled, ((0, 0), (1, 0))).astype(np.int32))

    def kernel_map(self) -> backend.KernelMap:
        """A new 3³ submanifold map, with nothing cached."""
        index = backend.RowIndex(self.coords)
        return cube_map(index, index)

    @cached_property
    def pairs(self) -> int:
        """The links of that map."""
        return int((np.asarray(backend.neighbor_table(self.kernel_map())) >= 0).sum())

    def describe(self) -> dict[str, int]:
        return {"side": self.side, "voxels": self.voxels, "pairs": self.pairs}


class Work(NamedTuple):
    """``run`` returns arrays to evaluate, which take ``flops`` useful operations if known."""

    run: Callable[[], Any]
    flops: int | None = None


class Workload(NamedTuple):
    """One row of the report. ``dense`` is a matrix product of the same arithmetic."""

    name: str
    channels: int | None
    dtype: str
    build: Callable[[Shell], Work]
    dense: Callable[[Shell], Work] | None = None
    rough: bool = False
    only_on_metal: bool = False


def _random(dtype: mx.Dtype, *shape: int) -> mx.array:
    # MLX's generator is slow on the CPU.
    values = np.random.default_rng(0).random(shape, np.float32) - 0.5
    array = mx.array(values).astype(dtype)
    mx.eval(array)
    return array


def _relation(shell: Shell) -> Work:
    return Work(lambda: backend.prepare(shell.kernel_map()))


def _downsampling(shell: Shell) -> Work:
    return Work(lambda: backend.coarsen(backend.RowIndex(shell.coords), (2, 2, 2)))


def _convolution(form: str, channels: int, dtype: mx.Dtype, shell: Shell) -> Work:
    if form == "weight gradient":
        work = product("weight_gradient", channels, dtype, shell.kernel_map())
        return Work(work.run, 2 * shell.pairs * channels**2)
    feats = _random(dtype, shell.voxels, channels)
    weight: Any = _random(dtype, channels, 3, 3, 3, channels)
    weight = quantize_weight(weight, bits=4) if form == "int4 convolution" else weight
    x = SparseTensor(shell.coords, feats)
    flops = 2 * shell.pairs * channels**2

    def convolve(feats: mx.array, weight: mx.array) -> mx.array:
        with tiles.in_slabs() if form == "convolution in slabs" else contextlib.nullcontext():
            return subm_conv3d(x.replace(feats=feats), weight, kernel_size=3).feats

    if form == "conv 3³ + backward":
        return Work(lambda: mx.vjp(convolve, [feats, weight], [feats]), 3 * flops)
    return Work(lambda: convolve(feats, weight), flops)


def _matmul(channels: int, dtype: mx.Dtype, shell: Shell) -> Work:
    depth = round(shell.pairs / shell.voxels) * channels
    left, right = _random(dtype, shell.voxels, depth), _random(dtype, depth, channels)
    return Work(lambda: left @ right, 2 * shell.voxels * depth * channels)


def _network(dtype: mx.Dtype, backward: bool, shell: Shell) -> Work:
    model, feats = _minkunet(dtype), _random(dtype, shell.voxels, _INPUTS)
    model.train(backward)

    def forward() -> mx.array:
        # A new tensor has new geometry, so every relation is built again.
        return model(SparseTensor(shell.coords, feats)).feats

    return Work(nn.value_and_grad(model, lambda: forward().mean()) if backward else forward)


@lru_cache(maxsize=1)
def _minkunet(dtype: mx.Dtype) -> nn.Module:
    model = MinkUNet18(_INPUTS, _CLASSES)
    model.set_dtype(dtype)
    mx.eval(model.parameters())
    return model


def product(operation: str, channels: int, dtype: mx.Dtype, kernel_map: backend.KernelMap) -> Work:
    """One kernel of the tile table, over a 3³ submanifold relation."""
    feats = _random(dtype, kernel_map.n_in, channels)
    if operation == "weight_gradient":
        return Work(lambda: weight_gradient(feats, feats, kernel_map, _TAPS))
    weight = _random(dtype, channels, _TAPS, channels)
    return Work(lambda: backend.gather_gemm([feats], weight, kernel_map))


def _convolution_row(
    channels: int, dtype_name: str, form: str = "convolution 3³", **options: bool
) -> Workload:
    dtype = getattr(mx, dtype_name)
    build, dense = partial(_convolution, form, channels, dtype), partial(_matmul, channels, dtype)
    return Workload(form, channels, dtype_name, build, dense, **options)


WORKLOADS = (
    Workload("relation 3³", None, "int32", _relation),
    Workload("relation 2³, stride 2", None, "int32", _downsampling),
    _convolution_row(32, "float32"),
    _convolution_row(128, "float32"),
    _convolution_row(64, "float16"),
    _convolution_row(256, "float16"),
    _convolution_row(64, "float32", "conv 3³ + backward"),
    _convolution_row(32, "float16", rough=True),
    _convolution_row(96, "float16", rough=True),
    _convolution_row(96, "float16", "convolution in slabs", rough=True, only_on_metal=True),
    _convolution_row(96, "float16", "weight gradient", rough=True),
    _convolution_row(96, "float16", "conv 3³ + backward", rough=True),
    _convolution_row(128, "bfloat16", rough=True),
    _convolution_row(128, "float16", "int4 convolution", rough=True),
    Workload("MinkUNet18", None, "float32", partial(_network, mx.float32, False)),
    Workload("MinkUNet18 + backward", None, "float32", partial(_network, mx.float32, True)),
    Workload("MinkUNet18", None, "float16", partial(_network, mx.float16, False)),
    Workload(
        "MinkUNet18 + backward",
        None,
        "float16",
        partial(_network, mx.float16, True),
        only_on_metal=True,
    ),
)
