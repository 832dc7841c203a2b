import mlx.core as mx
import numpy as np
from mlx.utils import tree_map_with_path

from mlx_lattice import SparseTensor


def cloud(seed=0, channels=4, *, stride=1, items=2, extent=6, dtype=mx.float32):
    rng = np.random.default_rng(seed)
    sites = rng.permutation(np.argwhere(rng.random((items, extent, extent, extent)) < 0.3))
    coords = mx.array(sites - [0, 3, 2, 1], mx.int32)
    feats = mx.array(rng.normal(size=(len(sites), channels)), dtype)
    return SparseTensor(coords, feats, stride, batch_counts=np.bincount(sites[:, 0]).tolist())


def trained(model):
    """``model`` in evaluation mode, with no bias, scale or statistic at its neutral value."""
    rng = np.random.default_rng(1)

    def disturb(path, value):
        if value.ndim != 1:
            return value
        low = 0.5 if path.endswith(("var", "weight")) else -0.5
        return mx.array(rng.uniform(low, low + 1, value.shape), value.dtype)

    model.update(tree_map_with_path(disturb, model.parameters()))
    return model.eval()


def assert_same(got, want, atol=1e-5):
    if isinstance(want, SparseTensor):
        assert got.stride == want.stride
        np.testing.assert_array_equal(got.coords, want.coords)
        got, want = got.feats, want.feats
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, atol)
    else:
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=atol, rtol=atol)
