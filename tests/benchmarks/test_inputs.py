"""The benchmarks run on scans of the stated density, and give spconv the same work."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from benchmarks import attention, harness, matmul
from benchmarks.scans import SCANS
from mlx_lattice import SparseTensor
from mlx_lattice.backend.cases import Sample
from mlx_lattice.models import MinkUNet18

ROOT = Path(__file__).parents[2]
ROWS_AND_LINKS = {"outdoor": (91_767, 3.773), "indoor": (67_104, 8.020)}


def rows_and_links(coords):
    return len(coords), harness.count_edges(coords) / len(coords)


@pytest.mark.parametrize("name", SCANS)
def test_the_real_scans_have_the_stated_density(shared, name):
    coords = SCANS[name].voxels(shared / "data" / "scans")
    assert rows_and_links(coords) == pytest.approx(ROWS_AND_LINKS[name], abs=1e-3)


@pytest.mark.parametrize("name", SCANS)
def test_the_generated_scans_are_as_dense(name):
    assert rows_and_links(SCANS[name].voxels(None)) == pytest.approx(ROWS_AND_LINKS[name], rel=0.02)


def test_every_benchmark_imports():
    for path in ROOT.glob("benchmarks/**/*.py"):
        if not path.stem.endswith("_peer"):  # Those need spconv.
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))


def test_a_share_is_the_median_ratio_to_the_matmul_on_either_side(tmp_path):
    bench = harness.Bench(argparse.Namespace(threads=2, repeats=1), tmp_path)
    rounds = harness.Rounds(seconds=[1, 2, 10], rates=[10, 30, 2, 2])
    result = bench.of_limit("work", None, 8, rounds, None)
    assert result.ratio == pytest.approx(np.median([8 / 1 / 20, 8 / 2 / 16, 8 / 10 / 2]))


def test_the_attention_benchmark_runs(tmp_path, monkeypatch, cpu_route):
    monkeypatch.setattr(attention, "ROWS", 64)
    monkeypatch.setattr(matmul, "_TIME_ON_REQUEST", "for _ in open(0): print(1, flush=True)")
    bench = harness.Bench(argparse.Namespace(threads=2, repeats=1), tmp_path)
    bench.scans = {"small": np.array(Sample().cloud(64))}
    results = [*attention.patches(bench), *attention.windows(bench), *attention.memory(bench)]
    assert len(results) == 17 and all(result.ratio > 0 for result in results)


def test_a_folder_without_the_scans_is_refused(tmp_path):
    command = [sys.executable, "-m", "benchmarks.cpu", "--scans", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "lacks kitti_sweep.bin and office.pcd" in done.stderr


@pytest.mark.slow
def test_spconvs_network_is_ours():
    pytest.importorskip("spconv.pytorch")
    import torch

    from benchmarks import spconv_peer

    ours, theirs = MinkUNet18(4, 20).eval(), spconv_peer.minkunet18().eval()
    modules = [ours.stem.conv]
    stages = [*zip(ours.down, ours.encoder, strict=True), *zip(ours.up, ours.decoder, strict=True)]
    for unit, blocks in stages:
        modules.append(unit.conv)
        for block in blocks:
            modules += [block.conv1, block.conv2]
            modules += [block.shortcut.conv] if "shortcut" in block else []
    weights = [weight for weight in theirs.parameters() if weight.ndim > 1]
    for module, weight in zip([*modules, ours.head], weights, strict=True):
        # Without the gain, the deep levels would fade from the result.
        module.weight = 4 * mx.array(weight.detach().numpy()).reshape(module.weight.shape)
        weight.data *= 4
    ours.head.bias = mx.array(theirs[-1].bias.detach().numpy())

    sample = Sample()
    coords, feats = sample.cloud(300) * mx.array([1, 1, 2, 3]), sample.floats(300, 4)
    # On several threads spconv's CPU convolution gets some rows wrong.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        x = spconv_peer.Tensor(torch.tensor(np.array(feats)), *spconv_peer.boxed(np.array(coords)))
        expected = theirs(x).features.numpy()
    torch.set_num_threads(threads)
    actual = ours(SparseTensor(coords, feats)).feats
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
