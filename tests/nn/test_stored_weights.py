"""Weights saved by version 1.0, whose layout the converter shares, keep giving its results."""

from pathlib import Path

import mlx.core as mx
import mlx.nn
import pytest

from mlx_lattice import SparseTensor, nn
from tests.oracle import assert_close

STORED = Path(__file__).parents[1] / "fixtures" / "weights_v1"


def build():
    return mlx.nn.Sequential(
        nn.SubmConv3d(3, 4, kernel_size=(3, 1, 3)),
        nn.BatchNorm(4),
        nn.ConvNd(4, 4, ndim=3, stride=2, region="cross"),
        nn.ConvTranspose3d(4, 4, groups=2),
        nn.Linear(4, 2),
    ).eval()


@pytest.mark.parametrize(("name", "bits"), [("float", None), ("int4", 4), ("int8", 8)])
def test_stored_weights_give_the_stored_result(name, bits):
    model, case = build(), mx.load(str(STORED / "case.safetensors"))
    if bits:
        mlx.nn.quantize(model, bits=bits)
    model.load_weights(str(STORED / f"{name}.safetensors"))
    assert_close(model(SparseTensor(case["coords"], case["feats"])).feats, case[name])
