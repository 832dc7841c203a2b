"""Random chains of operations on every route, each step against the dense oracle.

``MLX_LATTICE_TEST_CASES`` sets the number of chains for each route, and ``MLX_LATTICE_TEST_SEED``
their seed.
"""

import os

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings, strategies as st

from mlx_lattice import SparseTensor, fused, ops
from tests import oracle
from tests.oracle import Kernel, exact, normal, rows_of

CASES = int(os.environ.get("MLX_LATTICE_TEST_CASES", 60))
CHANNELS = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16, 17, 33])
CORNERS = st.sampled_from([0, -3, 2**15 - 2, 2**21 - 1, -(2**24) - 1, 2**31 - 4, -(2**31)])
MOST_ROWS = 150


def draw_rows(draw, rng, corners, batches):
    """Shuffled rows in a small box at each corner; a batch item may get none."""
    count = draw(st.sampled_from([0, 1, 2, 7, 12, 20, 33]))
    extent = 4 if corners.shape[1] < 3 else 3 if corners.shape[1] < 5 else 2
    cells = corners[rng.integers(len(corners), size=count)]
    cells = cells + rng.integers(extent, size=cells.shape)
    rows = dict.fromkeys(map(tuple, np.c_[rng.integers(batches, size=count), cells].tolist()))
    return mx.array(np.array(list(rows), np.int32).reshape(-1, 1 + corners.shape[1]))


def as_view(draw, array):
    """The same values in another memory layout."""
    layout = draw(st.sampled_from(["plain", "reversed", "columns", "sliced"]))
    if layout == "reversed":
        return mx.contiguous(array[::-1])[::-1]
    if layout == "columns":
        return mx.contiguous(array.T).T
    return (
        mx.concatenate([array[..., :1], array], axis=-1)[..., 1:] if layout == "sliced" else array
    )


def draw_geometry(draw, x, family):
    def axes(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(x.ndim))

    region = draw(st.sampled_from(["cube", "cross", "custom"]))
    size = axes(1, 3, 5) if region == "cross" or family == "submanifold" else axes(1, 2, 3, 4)
    if region == "custom":
        offset = st.tuples(*[st.integers(-2, 2)] * x.ndim)
        region = draw(st.lists(offset, min_size=1, max_size=5, unique=True))
    elif region == "cube":
        size = tuple(k if np.prod(size[: axis + 1]) <= 36 else 1 for axis, k in enumerate(size))
    geometry = {"kernel_size": size, "region": region, "dilation": axes(1, 1, 2)}
    if family != "submanifold":
        steps = draw(st.sampled_from([size, axes(1, 2, 3)]))
        pairs = zip(steps, x.stride, strict=True)
        stride = tuple(1 if family == "transposed" and cell % s else s for s, cell in pairs)
        geometry |= {"stride": stride, "padding": axes(0, 0, 1)}
    return geometry


def kernel_step(draw, rng, x, ancestors):
    family = draw(st.sampled_from(["forward", "submanifold", "transposed"]))
    geometry, rows = draw_geometry(draw, x, family), rows_of(x)
    kernel, goes_up = Kernel.of(x.ndim, **geometry), family == "transposed"
    mode = (
        None
        if family == "submanifold"
        else draw(st.sampled_from([None, None, "sum", "avg", "max"]))
    )
    expand = draw(st.booleans())
    finer = tuple(cell // s for cell, s in zip(x.stride, kernel.stride, strict=True))
    if family == "submanifold":
        outputs = rows
    elif not goes_up:
        outputs = kernel.expanded(rows) if expand else kernel.coarsened(rows)
    elif not (expand or mode) and ancestors and ancestors[-1][0] == finer:
        outputs = ancestors[-1][1]
    else:
        outputs = kernel.generated(rows)
    assume(len(outputs) <= MOST_ROWS)
    if not all(-(2**31) <= cell < 2**31 for row in outputs for cell in row):
        outputs = None
    if not (goes_up and mode) and family != "submanifold":
        geometry["expand"] = expand
    links = kernel.links(rows, outputs or [], goes_up)
    geometry = geometry if goes_up else oracle.shifted(geometry)
    if mode:
        pool = ops.pool_transpose_nd if goes_up else ops.pool_nd
        return (
            lambda x: pool(x, mode=mode, **geometry),
            lambda f: oracle.dense_pool(links, f, mode),
            [],
            outputs,
        )

    groups = draw(st.sampled_from([1, 1, 1, x.channels]))
    c_out = draw(CHANNELS) if groups == 1 else groups
    weight = normal(rng, len(links), x.channels // groups, c_out) / (x.channels // groups) ** 0.5
    blocks = np.eye(groups) if groups > 1 else np.ones(1)
    conv = {"forward": ops.conv_nd, "submanifold": ops.subm_conv_nd}.get(
        family, ops.conv_transpose_nd
    )
    is_dense = x.ndim == 1 and kernel.region == "cube"

    def run(x, weight, bias):
        return conv(
            x, weight.transpose(2, 0, 1) if is_dense else weight, bias, groups=groups, **geometry
        )

    def definition(feats, weight, bias):
        return oracle.dense_conv(links, feats, weight * exact(blocks)) + bias

    return run, definition, [weight, normal(rng, c_out)], outputs


def join_step(draw, rng, x, _):
    rows = rows_of(x)
    near = np.array([row[1:] for row in rows[:2]] or [[0] * x.ndim]).clip(max=2**31 - 4)
    coords = draw_rows(draw, rng, near, x.batch_size)
    others, join = (
        list(map(tuple, coords.tolist())),
        draw(st.sampled_from(["inner", "outer", "right"])),
    )
    choices = {"inner": [row for row in rows if row in others], "right": others}
    outputs = choices.get(join, list(dict.fromkeys(rows + others)))
    left, right = (exact(Kernel.of(x.ndim, 1).links(side, outputs)[0]) for side in (rows, others))
    return (
        lambda x, g: ops.sparse_sub(x, SparseTensor(coords, g, x.stride), join=join),
        lambda f, g: left @ f - right @ g,
        [normal(rng, len(others), x.channels)],
        outputs,
    )


def prune_step(draw, rng, x, _):
    rows = rows_of(x)
    kept = rng.permutation(len(rows))[: draw(st.integers(0, len(rows)))]
    picks = exact(np.eye(len(rows))[kept])
    return (
        lambda x: ops.prune(x, mx.array(kept, mx.int32)),
        lambda f: picks @ f,
        [],
        [rows[n] for n in kept],
    )


def norm_step(draw, rng, x, _):
    def definition(feats, weight):
        if not feats.size:
            return feats
        unit = (feats - feats.mean(0)) / mx.sqrt(feats.var(0) + 0.25) * weight + feats
        return unit * mx.sigmoid(unit)

    run = fused(lambda x, weight: ops.silu(ops.batch_norm(x, weight=weight, eps=0.25) + x))
    return run, definition, [normal(rng, x.channels)], rows_of(x)


def check_step(draw, x, run, definition, parameters, outputs):
    size = x.active_rows.item()
    arrays = [as_view(draw, array.astype(x.dtype)) for array in (x.feats, *parameters)]
    y = run(x.replace(feats=arrays[0]), *arrays[1:])
    assert rows_of(y) == outputs and y.dtype == x.dtype
    assert y.batch_counts == tuple(np.bincount([row[0] for row in outputs], minlength=x.batch_size))
    got = oracle.gradients(
        lambda f, *rest: run(x.replace(feats=f), *rest).feats[: len(outputs)], *arrays
    )
    with mx.stream(mx.cpu):
        wide = [array.astype(mx.float64) for array in arrays]
        want = oracle.gradients(lambda f, *rest: definition(f[:size], *rest), *wide)
    for ours, theirs in zip(got, want, strict=True):
        bound = 2 * oracle.TOLERANCE[x.dtype] * np.abs(oracle.host(theirs)).max(initial=1)
        np.testing.assert_allclose(
            oracle.host(ours), oracle.host(theirs), 0, bound, equal_nan=False
        )
    return y


@seed(int(os.environ.get("MLX_LATTICE_TEST_SEED", 0)))
@settings(max_examples=CASES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_chain(route, data):
    draw = data.draw
    rng, ndim = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(1, 7))
    corners = np.array(draw(st.lists(st.tuples(*[CORNERS] * ndim), min_size=1, max_size=2)))
    batches, dtype = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from([mx.float32, mx.float16, mx.bfloat16])),
    )
    coords = as_view(draw, draw_rows(draw, rng, corners, batches))
    feats = normal(rng, coords.shape[0], draw(CHANNELS), dtype=dtype)
    x = SparseTensor(
        coords, feats, 12, batch_counts=np.bincount(coords[:, 0].tolist(), minlength=batches)
    )
    x = oracle.padded(x) if draw(st.booleans()) else x
    ancestors = []
    for _ in range(draw(st.integers(1, 4))):
        step = draw(st.sampled_from([kernel_step] * 5 + [join_step, prune_step, norm_step]))
        run, definition, parameters, outputs = step(draw, rng, x, ancestors)
        if outputs is None:
            with pytest.raises(ValueError, match="overflows the int32"):
                run(x, *(array.astype(dtype) for array in parameters))
            return
        y = check_step(draw, x, run, definition, parameters, outputs)
        if any(coarse > fine for coarse, fine in zip(y.stride, x.stride, strict=True)):
            ancestors.append((x.stride, rows_of(x)))
        elif y.stride != x.stride:
            strides = [stride for stride, _ in ancestors]
            del ancestors[strides.index(y.stride) if y.stride in strides else 0 :]
        poison = mx.where(mx.arange(y.capacity)[:, None] < y.active_rows, 0, mx.nan).astype(dtype)
        x = y.replace(feats=2 * mx.tanh(y.feats) + poison)
