import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, nn, ops
from mlx_lattice.backend.reference import attention
from tests.ops.clouds import HIGHEST, normal, random_rows, tensor_on

ROWS = random_rows(70, batches=3) * [2, 1, 1, 1]
HEADS = 2


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", {mx.cpu: 300, mx.gpu: 300})
    monkeypatch.setattr(attention, "_FEWEST_QUERIES", 2)


def dense(query, key, value, meets, scale=None):
    """Attention in float64, over an (N, M) table of which rows meet."""
    q, k, v = (np.asarray(a, np.float64).reshape(len(a), HEADS, -1) for a in (query, key, value))
    weights = np.exp(np.einsum("nhc,mhc->hnm", q, k) * (scale or q.shape[2] ** -0.5)) * meets
    weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
    return np.einsum("hnm,mhc->nhc", weights, v).reshape(len(q), -1)


def same_window(asked, known, size=None, shift=0):
    def window(rows):
        return np.column_stack([rows[:, 0], (rows[:, 1:] + shift) // size if size else 0 * rows])

    return (window(asked)[:, None] == window(known)).all(axis=2)


def check_with_derivatives(function, oracle, *inputs):
    """Values, and both derivatives against central differences along a random direction."""
    arrays, expected = [mx.array(a) for a in inputs], oracle(*inputs)
    pull = normal(*expected.shape, seed=9)
    (result,), gradients = mx.vjp(function, arrays, [mx.array(pull)])
    np.testing.assert_allclose(result, expected, atol=1e-5)
    steps, total = [normal(*a.shape, seed=8) for a in inputs], 0
    for number, (gradient, step) in enumerate(zip(gradients, steps, strict=True)):
        moved = [
            oracle(
                *(a + h * step.astype(float) if i == number else a for i, a in enumerate(inputs))
            )
            for h in (1e-6, -1e-6)
        ]
        slope = (moved[0] - moved[1]) / 2e-6
        np.testing.assert_allclose(np.vdot(gradient, step), np.vdot(slope, pull), atol=2e-4)
        total += slope
    _, (tangent,) = mx.jvp(function, arrays, [mx.array(step) for step in steps])
    np.testing.assert_allclose(tangent, total, atol=1e-4)


@pytest.mark.parametrize(("size", "shift"), [(None, 0), (4, 0), ((4, 3, 8), (2, -1, 4))])
@pytest.mark.parametrize("other_keys", [False, True])
def test_attention_within_items_and_windows(route, small_chunks, size, shift, other_keys):
    known = random_rows(50, batches=4, seed=1) if other_keys else ROWS

    def run(q, k, v):
        query = tensor_on(ROWS, q, 3)
        key = tensor_on(known, k, 3)
        key = key if other_keys else query.replace(feats=key.feats)
        value = key.replace(feats=tensor_on(known, v, 3).feats)
        y = ops.sparse_attention(query, key, value, num_heads=HEADS, window_size=size, shift=shift)
        assert y.same_coords(query)
        return y.feats[: len(ROWS)]

    meets = same_window(ROWS, known, size, shift)
    inputs = normal(len(ROWS), 8), normal(len(known), 8, seed=1), normal(len(known), 6, seed=2)
    check_with_derivatives(run, lambda *a: dense(*a, meets), *inputs)


@pytest.mark.parametrize("masked", [False, True])
def test_cross_attention(route, small_chunks, masked):
    mask = normal(6, 5) > 0 if masked else np.ones((6, 5), bool)
    mask[4] &= not masked

    def run(q, k, v):
        options = {"mask": mx.array(mask)} if masked else {}
        k, v = (a + mx.array(np.where(mask, 0, np.nan), mx.float32)[..., None] for a in (k, v))
        y = ops.cross_attention(tensor_on(ROWS, q, 2), k, v, num_heads=HEADS, scale=0.3, **options)
        return y.feats[: len(ROWS)]

    meets = (ROWS[:, :1] == np.arange(30) // 5) & mask.ravel()
    check_with_derivatives(
        run,
        lambda q, k, v: dense(q, k.reshape(30, -1), v.reshape(30, -1), meets, 0.3),
        normal(len(ROWS), 8),
        normal(6, 5, 8, seed=1),
        normal(6, 5, 4, seed=2),
    )


def same_patch(rows, order, size):
    """A row meets its patch, and one in the rest of an item meets that item's last rows."""
    meets, along = (
        np.zeros((len(rows),) * 2, bool),
        np.array(ops.serialize(mx.array(rows), order).order),
    )
    for item in set(rows[:, 0]):
        own = along[rows[along, 0] == item]
        for start in range(0, len(own), size):
            meets[np.ix_(own[start : start + size], own[: start + size][-size:])] = True
    return meets


@pytest.mark.parametrize(("order", "size"), [("z", 8), ("hilbert-trans", 23), ("hilbert", 2**40)])
def test_attention_within_patches(route, small_chunks, order, size):
    def run(q, k, v):
        query = tensor_on(ROWS, q, 3)
        key, value = (query.replace(feats=tensor_on(ROWS, a, 3).feats) for a in (k, v))
        y = ops.patch_attention(query, key, value, num_heads=HEADS, patch_size=size, order=order)
        assert y.same_coords(query)
        return y.feats[: len(ROWS)]

    meets = same_patch(ROWS, order, size)
    inputs = normal(len(ROWS), 8), normal(len(ROWS), 8, seed=1), normal(len(ROWS), 6, seed=2)
    check_with_derivatives(run, lambda *a: dense(*a, meets), *inputs)


def test_the_patch_module_drops_weights_only_in_training():
    x = tensor_on(ROWS, normal(len(ROWS), 8))
    layer = nn.PatchAttention(8, HEADS, patch_size=8, order="z-trans", dropout=0.5)
    assert not mx.allclose(layer(x).feats, layer(x).feats, atol=1e-2)
    projected = (f(x.feats) for f in (layer.query_proj, layer.key_proj, layer.value_proj))
    expected = layer.out_proj(mx.array(dense(*projected, same_patch(ROWS, "z-trans", 8))))
    np.testing.assert_allclose(layer.eval()(x).feats, expected, atol=1e-5)


def test_a_position_bias_can_make_each_voxel_read_its_neighbour():
    x = SparseTensor(mx.array([[0, 2], [0, 0], [0, 1]]), mx.array([[30.0], [10.0], [20.0]]))
    # The rows are for offsets of -2 to 2, and a key one cell higher is at -1.
    table = mx.array([[0.0], [90.0], [40.0], [0.0], [0.0]])
    y = ops.patch_attention(x, x, x, scale=0, position_bias=table)
    np.testing.assert_allclose(y.feats[:, 0], [30, 20, 30], rtol=1e-6)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_traced_coordinates_and_masks(small_chunks, monkeypatch, compiled):
    def run(coords, feats, count, tokens, mask):
        def both(feats):
            x = SparseTensor(
                coords, feats, active_rows=count, batch_counts=(0, 0, 0, 0, len(feats))
            )
            x = ops.patch_attention(x, x, x, num_heads=HEADS, patch_size=8, order="hilbert")
            x = ops.sparse_attention(x, x, x, num_heads=HEADS, window_size=4, shift=2)
            return ops.cross_attention(x, tokens, tokens, num_heads=HEADS, mask=mask).feats

        return both(feats), mx.grad(lambda v: both(v).square().sum())(feats)

    x, mask = tensor_on(ROWS, normal(len(ROWS), 8), 3), normal(5, 3) > 0
    mask[2] = False
    inputs = x.coords, x.feats, x.active_rows, mx.array(normal(5, 3, 8)), mx.array(mask)
    expected = run(*inputs)
    if not compiled:
        # The groups of traced coordinates, without the time that the compiler takes.
        for module in ("attention", "morton"):
            monkeypatch.setattr(
                f"mlx_lattice.backend.primitives.{module}.read_back", lambda _: None
            )
    for traced, plain in zip(
        (mx.compile(run) if compiled else run)(*inputs), expected, strict=True
    ):
        np.testing.assert_allclose(traced, plain, atol=1e-5, equal_nan=False)


def test_checkpoint_vmap_and_second_derivatives(small_chunks):
    x, layer = tensor_on(ROWS, normal(len(ROWS), 6)), nn.SelfAttention(6, 1, rotary=True)
    step = mx.array(normal(*x.shape, seed=1))

    def slope(feats, module=layer):
        return mx.grad(lambda v: module(x.replace(feats=v)).feats.square().sum())(feats)

    np.testing.assert_allclose(slope(x.feats, mx.checkpoint(layer)), slope(x.feats), atol=1e-6)
    both = mx.vmap(slope)(mx.stack([x.feats, step]))
    np.testing.assert_allclose(both, mx.stack([slope(x.feats), slope(step)]), atol=1e-6)
    curvature = mx.grad(lambda v: (slope(v) * step).sum())(x.feats)
    difference = (slope(x.feats + 0.01 * step) - slope(x.feats - 0.01 * step)) / 0.02
    np.testing.assert_allclose(curvature, difference, atol=1e-3)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_half_precision_with_float32_parameters(dtype):
    x, layer = tensor_on(ROWS, normal(len(ROWS), 12)), nn.SelfAttention(12, HEADS, rotary=True)
    y = layer(x.astype(dtype))
    assert y.dtype == dtype
    np.testing.assert_allclose(y.feats.astype(mx.float32), layer(x).feats, atol=2e-2)


def test_no_rows_and_no_tokens(route):
    empty = SparseTensor(mx.zeros((0, 4), mx.int32), mx.zeros((0, 12)), batch_counts=(0, 0))
    assert nn.SelfAttention(12, 2, window_size=2, rotary=True)(empty).feats.tolist() == []
    assert nn.PatchAttention(12, 2)(empty).shape == (0, 12)
    assert nn.SinusoidalEmbedding()(empty).shape == (0, 12)
    assert nn.CrossAttention(12, 2)(empty, mx.ones((2, 3, 12))).shape == (0, 12)
    x, none = tensor_on(ROWS, normal(len(ROWS), 12)), mx.zeros((5, 0, 12))
    assert not ops.cross_attention(x, none, none).feats.any()
    assert not ops.sparse_attention(x, empty, empty).feats.any()


def test_modules_equal_mlx_attention_on_each_item():
    x, tokens = tensor_on(ROWS, normal(len(ROWS), 8), 2), mx.array(normal(5, 4, 3))
    mask = mx.arange(4) < mx.array([[4], [1], [2], [0], [3]])
    padded = mx.where(mask[..., None], tokens, mx.nan)
    own, across = nn.SelfAttention(8, HEADS), nn.CrossAttention(8, HEADS, token_dims=3)
    for layer, extra, width in ((own, (), 8), (across, (padded, mask), 3)):
        peer = mlx.nn.MultiHeadAttention(8, HEADS, key_input_dims=width, bias=True)
        peer.update(layer.parameters())
        y = layer(x, *extra)
        for item in (0, 2, 4):
            rows = x.features_at(item)[None]
            known = tokens[item : item + 1, : mask[item].sum().item()] if extra else rows
            np.testing.assert_allclose(y.features_at(item), peer(rows, known, known)[0], atol=1e-5)
        loss = mlx.nn.value_and_grad(layer, lambda f, *a: f(x, *a).feats.square().sum())
        assert all(mx.isfinite(g).all() for _, g in tree_flatten(loss(layer, *extra)[1]))


@pytest.mark.parametrize("ndim", [1, 3])
def test_position_encodings(ndim):
    rows = random_rows(30, ndim, extent=2**31)
    feats, count = normal(len(rows), 30), 15 // (2 * ndim)
    x = tensor_on(rows, feats, 1)
    angles = rows[:, 1:, None] * 50.0 ** (-np.arange(count) / count)

    waves = np.concatenate([np.sin(angles), np.cos(angles)], axis=2).reshape(len(rows), -1)
    expected = np.pad(waves, ((0, 1), (0, 15 - waves.shape[1])))
    np.testing.assert_allclose(ops.sinusoidal_embedding(x, 15, base=50).feats, expected, atol=1e-5)
    added = nn.SinusoidalEmbedding(base=50)(tensor_on(rows, feats[:, :15]))
    np.testing.assert_allclose(added.feats, feats[:, :15] + expected[:-1], atol=1e-5)

    def rotated(values):
        heads = values.astype(np.float64).reshape(len(rows), 2, 15)
        pairs = heads[..., : 2 * ndim * count].copy().view(complex)
        heads[..., : 2 * ndim * count] = (
            pairs * np.exp(1j * angles).reshape(len(rows), 1, -1)
        ).view(float)
        return heads.reshape(values.shape)

    rope = nn.RotaryEmbedding(2, base=50)
    check_with_derivatives(lambda v: rope(tensor_on(rows, v, 1)).feats[:-1], rotated, feats)


def test_rotary_attention_depends_on_relative_positions_only():
    feats = normal(len(ROWS), 12)
    layer = nn.SelfAttention(12, HEADS, window_size=4, shift=2, rotary=True)
    near, far, mirrored = (
        layer(tensor_on(rows, feats)).feats
        for rows in (
            ROWS,
            np.add(ROWS, [0, HIGHEST - 3, -400, 8]),
            ROWS * [1, -1, 1, 1] - [0, 1, 0, 0],
        )
    )
    np.testing.assert_allclose(far, near, atol=1e-5)
    assert np.abs(mirrored - near).max() > 1e-2


@pytest.mark.parametrize("route", ["cpu", "reference"], indirect=True)
def test_training_memory_is_linear_in_the_rows(route, on_cpu, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", {mx.cpu: 1, mx.gpu: 1})

    def peak(n):
        x = SparseTensor(mx.array([[0, i] for i in range(n)]), mx.array(normal(n, 2)))
        loss = lambda y: ops.sparse_attention(y, y, y).feats.square().sum()  # noqa: E731
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mx.grad(lambda v: loss(x.replace(feats=v)))(x.feats))
        return mx.get_peak_memory() - before

    # Keeping the scores would take several arrays of this size.
    assert peak(4096) < 4096**2 * 4 / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.sparse_attention(x, x, x, num_heads=3), "num_heads is 3"),
        (lambda x: ops.sparse_attention(x, x, x, shift=1), "window_size"),
        (lambda x: ops.sparse_attention(x, x, x, window_size=0), "window_size"),
        (
            lambda x: ops.sparse_attention(x, x, x.replace(coords=x.coords + 1)),
            "share their coordinates",
        ),
        (
            lambda x: ops.sparse_attention(x.replace(stride=2), x, x, window_size=2),
            r"\(2, 2, 2\).*\(1, 1",
        ),
        (
            lambda x: ops.sparse_attention(x, x.replace(feats=x.feats[:, :2]), x),
            "4 channels and key has 2",
        ),
        (lambda x: ops.cross_attention(x, *[mx.ones((1, 3, 4))] * 2), "2 batch items"),
        (lambda x: ops.cross_attention(x, *[mx.ones((2, 4))] * 2), r"\(B, T, channels\)"),
        (lambda x: ops.cross_attention(x, *[mx.ones((2, 3, 4))] * 2, mask=mx.ones(3)), "mask"),
        (lambda x: ops.patch_attention(x, x, x, order="morton"), "order must be one of 'z'"),
        (lambda x: ops.patch_attention(x, x, x, patch_size=0), "patch_size must be positive"),
        (lambda x: ops.patch_attention(x, x, x, dropout=1), "dropout must be"),
        (lambda x: ops.patch_attention(x, x, x, position_bias=mx.ones((6, 1))), r"shape \(6, 1\)"),
        (lambda x: ops.patch_attention(x.replace(coords=x.coords + 1), x, x), "query and key"),
        (lambda x: ops.rotary_embedding(x), "at least 6"),
        (lambda x: ops.sinusoidal_embedding(x, 6, base=0), "base"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(SparseTensor(mx.array([[1, 0, 0, 0]]), mx.ones((1, 4))))
