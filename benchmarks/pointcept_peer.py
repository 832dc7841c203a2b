"""Point Transformer V3 as its authors publish it, on PyTorch and spconv, on the CPU.

It needs a checkout of https://github.com/Pointcept/PointTransformerV3, and ``addict``. That code
takes one function each from three packages that need compiling or CUDA, and PyTorch's own stand in.
"""

import importlib
import itertools
import statistics
import sys
import timeit
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from spconv.pytorch import SubMConv3d, ops

from benchmarks.process import peak_rss


class DropPath(torch.nn.Dropout):
    def forward(self, feats: torch.Tensor) -> torch.Tensor:
        return feats * super().forward(feats.new_ones(len(feats), 1))


def _segment_csr(src: torch.Tensor, indptr: torch.Tensor, reduce: str) -> torch.Tensor:
    return torch.segment_reduce(src, reduce, offsets=indptr)


def _flash(qkv: torch.Tensor, offsets: torch.Tensor, **options: Any) -> torch.Tensor:
    """PyTorch's fused attention for the CPU, on each patch."""
    patches = (
        qkv[a:b, None].permute(2, 1, 3, 0, 4) for a, b in itertools.pairwise(offsets.tolist())
    )
    settings = {"dropout_p": options["dropout_p"], "scale": options["softmax_scale"]}
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(*patch, **settings)[0].transpose(0, 1) for patch in patches])


def load(checkout: str | Path) -> Any:
    """The checkout's ``model`` module. This changes the process, so give it one of its own."""
    stand_ins: dict[str, Any] = {
        "timm.models.layers": SimpleNamespace(DropPath=DropPath),
        "torch_scatter": SimpleNamespace(segment_csr=_segment_csr),
        "flash_attn": SimpleNamespace(flash_attn_varlen_qkvpacked_func=_flash),
        "published": SimpleNamespace(__path__=[str(checkout)], __spec__=None),
    }
    sys.modules.update(stand_ins)
    # Flash attention is handed float16, which is slow on a CPU.
    torch.Tensor.half = torch.Tensor.float
    # spconv's backward pass asks for the CUDA stream even where there is no CUDA.
    ops.get_current_stream = int
    # In evaluation mode, spconv adds a bias only on CUDA. The mode changes nothing else.
    SubMConv3d.train = lambda layer, mode=True: layer
    return importlib.import_module("published.model")


def batch_of(coords: np.ndarray, feats: np.ndarray) -> dict[str, torch.Tensor]:
    """The network's input, for rows that are grouped by batch item."""
    rows = torch.tensor(coords).contiguous()
    cells = rows[:, 1:]
    return {
        "feat": torch.tensor(feats),
        "grid_coord": cells,
        "coord": cells.float(),
        "batch": rows[:, 0].long(),
    }


def measure(
    path: str, checkout: str, flash: bool, training: bool, repeats: int
) -> dict[str, float]:
    """The median seconds of a pass on the saved coordinates, after a warm-up, and the peak RSS."""
    coords = np.load(path)
    feats = np.random.default_rng(0).standard_normal((len(coords), 4), np.float32)
    net = load(checkout).PointTransformerV3(in_channels=4, enable_flash=flash).train(training)

    def run() -> None:
        with torch.set_grad_enabled(training):
            out = net(batch_of(coords, feats)).feat
        if training:
            torch.autograd.grad(out.square().mean(), list(net.parameters()))

    times = timeit.repeat(run, number=1, repeat=1 + repeats)
    return {"seconds": statistics.median(times[1:]), "rss": peak_rss()}
