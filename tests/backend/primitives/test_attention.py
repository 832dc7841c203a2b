"""The primitive on groups of any sizes. tests/ops/test_attention.py has its callers."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import backend
from mlx_lattice.backend import Groups, Scoring
from mlx_lattice.backend.cases import FLOATS, Sample
from mlx_lattice.backend.cpu.extension import native
from mlx_lattice.backend.metal import attention as metal, schedule, selfcheck
from mlx_lattice.backend.mlx_internals import IS_OLDER_MLX
from tests.backend.agreement import agree, agree_on_case, assert_close

SIZES = [(3, 0), (21, 18), (0, 2), (1, 1), (5, 7)]
ROWS = 33


def members(groups):
    sides = (
        np.split(np.array(side.sources), at)[1:-1]
        for side, at in zip((groups.queries, groups.keys), groups.bounds, strict=True)
    )
    return [
        (asked, known) for asked, known in zip(*sides, strict=True) if len(asked) and len(known)
    ]


def plain(groups, scoring, queries, keys, values, table=None):
    """In float64, a group and a head at a time."""
    q, k, v = (
        np.asarray(a, float).reshape(len(a), scoring.heads, -1) for a in (queries, keys, values)
    )
    out = np.zeros((len(q), *v.shape[1:]))
    for asked, known in members(groups):
        scores = np.einsum("nhc,mhc->nmh", q[asked], k[known]) * scoring.scale
        if table is not None:
            cells = np.array(scoring.cells, np.int64)
            for axis, part in enumerate(np.split(np.asarray(table, float), cells.shape[1])):
                offsets = cells[asked, axis, None] - cells[known, axis]
                scores += part[np.clip(offsets + len(part) // 2, 0, len(part) - 1)]
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        out[asked] = np.einsum("nmh,mhc->nhc", weights / weights.sum(1, keepdims=True), v[known])
    return out.reshape(len(q), -1)


def problem(sample, width=4, sizes=SIZES, rows=ROWS):
    operands = [sample.floats(rows, 2 * width) for _ in range(3)]
    return operands, sample.groups(sizes, rows), Scoring(2, width**-0.5)


def with_gradients(operands, groups, scoring):
    run = lambda *a: backend.attention(*a, groups, scoring)  # noqa: E731
    outputs, gradients = mx.vjp(run, operands, [operands[2]])
    return [*outputs, *gradients]


@pytest.mark.parametrize("width", [1, 8, 24, 128, 150])
def test_every_head_width_against_plain_loops(route, sample, width):
    operands, groups, scoring = problem(sample, width)
    out, *gradients = with_gradients(operands, groups, scoring)
    np.testing.assert_allclose(out, plain(groups, scoring, *operands), atol=1e-5)
    for number, gradient in enumerate(gradients):
        step, ends = np.array(sample.floats(*gradient.shape), float), []
        for h in (1e-6, -1e-6):
            moved = [np.array(a) + h * step * (i == number) for i, a in enumerate(operands)]
            ends.append(np.vdot(plain(groups, scoring, *moved), operands[2]))
        assert np.vdot(gradient, step) == pytest.approx((ends[0] - ends[1]) / 2e-6, abs=1e-3)


def test_the_table_and_its_gradient_over_all_of_int32(route, sample):
    operands, groups, scoring = problem(sample)
    scoring = scoring._replace(cells=sample.rows(ROWS, 5))
    table, step = sample.floats(25, 2), np.array(sample.floats(25, 2), float)
    run = lambda t: backend.attention(*operands, groups, scoring._replace(table=t))  # noqa: E731
    (out,), (gradient,) = mx.vjp(run, [table], [operands[0]])
    at, up, down = (
        plain(groups, scoring, *operands, np.array(table) + h * step) for h in (0, 1e-6, -1e-6)
    )
    np.testing.assert_allclose(out, at, atol=1e-5)
    slope = (up - down) / 2e-6
    assert np.vdot(gradient, step) == pytest.approx(np.vdot(slope, operands[0]), abs=1e-4)
    np.testing.assert_allclose(mx.jvp(run, [table], [mx.array(step)])[1][0], slope, atol=1e-4)


def test_dropout_takes_its_share_and_the_gradient_takes_the_same(route, sample):
    count = 32
    whole = backend.Segments(mx.array([0, count]), mx.arange(count), None, count)
    groups, zeros = backend.groups_of(whole, whole), mx.zeros((count, 2))
    identity = mx.tile(mx.eye(count), (1, 2))

    def weights(seed):
        scoring = Scoring(2, 1.0, dropout=0.25, seed=mx.array([seed], mx.uint32))
        run = lambda v: backend.attention(zeros, zeros, v, groups, scoring)  # noqa: E731
        (out,), (gradient,) = mx.vjp(run, [identity], [identity])
        out, gradient = (np.array(a).reshape(count, 2, count) for a in (out, gradient))
        np.testing.assert_allclose(gradient, out.T, atol=1e-6)
        return out * count

    first, second = weights(1), weights(2)
    assert set(np.round(first * 0.75, 4).flat) == {0, 1}
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    for one, other in ((first, second), (first[:, 0], first[:, 1]), (first[1:], first[:-1])):
        assert ((one == 0) & (other == 0)).mean() == pytest.approx(0.25**2, abs=0.025)


def test_large_scores_in_any_order_do_not_overflow(route, sample):
    (queries, keys, values), groups, scoring = problem(sample, sizes=[(9, 120)])
    operands = [queries * 30, keys * 30, values]
    out, *gradients = with_gradients(operands, groups, scoring)
    np.testing.assert_allclose(out, plain(groups, scoring, *operands), atol=1e-3)
    assert all(mx.isfinite(gradient).all() for gradient in gradients)


def test_nan_stays_in_its_group(route, sample):
    rows = backend.Segments(mx.array([0, 3, 6, 9]), mx.arange(9), None, 10)
    groups, is_bad = backend.groups_of(rows, rows), mx.array([[i in (4, 9)] for i in range(10)])
    operands = [mx.where(is_bad, mx.nan, sample.floats(10, 8)) for _ in range(3)]
    for result in with_gradients(operands, groups, Scoring(2, 1.0)):
        assert np.flatnonzero(np.isnan(result).any(axis=1)).tolist() == [3, 4, 5]
        assert not result[9].any()


def test_groups_of_unknown_sizes_give_the_same(route, sample):
    operands, groups, scoring = problem(sample)
    unknown = Groups(groups.queries, groups.keys, None)
    assert_close(
        with_gradients(operands, unknown, scoring), with_gradients(operands, groups, scoring)
    )


@pytest.mark.skipif(IS_OLDER_MLX, reason="before 0.32.5, MLX's float64 exp has float32's digits")
def test_float64_keeps_its_digits(on_cpu, sample):
    operands, groups, scoring = problem(sample)
    out = backend.attention(*(a.astype(mx.float64) for a in operands), groups, scoring)
    np.testing.assert_allclose(out, plain(groups, scoring, *operands), atol=1e-13)


def test_forward_over_reverse_and_third_derivatives(cpu_route, sample):
    (x, step, _), groups, scoring = problem(sample)
    slope = mx.grad(lambda v: backend.attention(v, v, v, groups, scoring).square().sum())
    curvature = mx.grad(lambda v: (slope(v) * step).sum())
    np.testing.assert_allclose(mx.jvp(slope, [x], [step])[1][0], curvature(x), atol=1e-4)
    third = mx.grad(lambda v: (curvature(v) * step).sum())(x)
    difference = (curvature(x + 0.003 * step) - curvature(x - 0.003 * step)) / 0.006
    np.testing.assert_allclose(third, difference, atol=2e-2)


@pytest.mark.parametrize("isa", native.supported_isas())
def test_each_instruction_set_gives_the_same_bits_on_any_threads(cpu_route, monkeypatch, isa):
    monkeypatch.setenv("MLX_LATTICE_ISA", isa)
    for dtype in FLOATS:
        agree_on_case("attention_gradient", dtype, SIZES, 5, 19, True)
    runs, arguments = [], problem(Sample(), 16, [(1300, 150), *SIZES], 1400)
    for threads in ("1", "3"):
        monkeypatch.setenv("MLX_LATTICE_NUM_THREADS", threads)
        runs.append(with_gradients(*arguments))
    assert all(map(mx.array_equal, *runs))
    np.testing.assert_allclose(runs[0][0], plain(*arguments[1:], *arguments[0]), atol=1e-5)


def test_metal_launches_are_bounded_by_their_work(device, sample, monkeypatch):
    if device is None:
        pytest.skip("only the emulator counts")
    operands, groups, scoring = problem(sample, 16, [(64, 64)], 64)
    groups = backend.groups_of(groups.queries, groups.keys)
    with selfcheck.disabled():
        whole = with_gradients(operands, groups, scoring)
        mx.eval(whole)
        # Two products forward, and three and four for the two sides' gradients.
        assert device.mmas * 8**3 == (2 + 3 + 4) * 2 * 64 * 64 * 16
        monkeypatch.setattr(schedule, "MAX_WORK_PER_LAUNCH", 4 * 16 * 64 * 64)
        assert all(map(mx.array_equal, with_gradients(operands, groups, scoring), whole))
    names = ("attention", "attention_query_gradient", "attention_key_gradient")
    assert [device.by_kernel[name] for name in names] == [1 + 4] * 3


@pytest.mark.parametrize(
    ("width", "sizes", "calls"),
    [
        (64, [(40, 40), (9, 40), (40, 40), (2, 0)], 2),
        (16, [(40, 40)], 0),
        (64, [(40, 40), (3, 3)], 0),
        (64, [(1, 32 + n) for n in range(17)], 0),
    ],
)
def test_mlx_attends_where_it_has_a_kernel(device, sample, monkeypatch, width, sizes, calls):
    fused, shapes = mx.fast.scaled_dot_product_attention, []
    spy = lambda *a, **k: shapes.append(a[0].shape) or fused(*a, **k)  # noqa: E731
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(metal, "has_runner", lambda: False)
    operands, groups, scoring = problem(sample, width, sizes, 95)
    agree("attention", *operands, groups, scoring)
    assert len(shapes) == calls


def test_transforms_accept_the_lazy_kernels_of_a_mac(device, sample):
    (x, *_), groups, scoring = problem(sample)
    run = lambda v: backend.attention(v, v, v, groups, scoring)  # noqa: E731
    slope = mx.grad(lambda v: run(v).square().sum())
    with selfcheck.disabled():
        want = slope(x)
        mapped = mx.vmap(slope)(mx.stack([x, x]))[1]
        for result in (mx.compile(slope)(x), mx.checkpoint(slope)(x), mapped):
            np.testing.assert_allclose(result, want, atol=1e-4)
        along = (2 * run(x) * mx.jvp(run, [x], [x])[1][0]).sum()
        np.testing.assert_allclose(along, (want * x).sum(), rtol=1e-3)
