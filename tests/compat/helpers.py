import numpy as np


def cloud(channels=3, *, ndim=3, side=8, batches=2, share=0.3, seed=0):
    """Shuffled unique rows inside a box, and their features."""
    rng = np.random.default_rng(seed)
    coords = rng.permutation(np.argwhere(rng.random((batches, *[side] * ndim)) < share))
    return coords.astype(np.int32), rng.normal(size=(len(coords), channels)).astype(np.float32)


def by_coordinate(coords, feats):
    return dict(zip(map(tuple, np.asarray(coords).tolist()), np.asarray(feats), strict=True))


def assert_same_rows(found, wanted, atol=1e-5):
    assert found.keys() == wanted.keys()
    np.testing.assert_allclose([found[row] for row in wanted], list(wanted.values()), atol=atol)


def assert_close(found, wanted, atol=1e-5):
    np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), rtol=1e-5, atol=atol)
