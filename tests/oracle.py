"""The index equations, cell by cell in Python ints. It uses none of the library's geometry."""

import itertools
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor

TOLERANCE = {mx.float64: 1e-11, mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}


def host(array):
    return np.array(array.astype(mx.float64, stream=mx.cpu))


def assert_close(got, want, dtype=mx.float32, slack=1):
    """No element is further off than the dtype's tolerance times the largest wanted value."""
    got, want = (host(a) if isinstance(a, mx.array) else np.asarray(a) for a in (got, want))
    assert got.shape == want.shape
    bound = slack * TOLERANCE[dtype] * np.abs(want).max(initial=1e-3)
    np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False)


def rows_of(x):
    return [tuple(row) for row in x.coords.tolist()[: x.active_rows.item()]]


def normal(rng, *shape, dtype=mx.float32):
    return mx.array(rng.normal(size=shape), mx.float64).astype(dtype, stream=mx.cpu)


def cloud(rng, count=60, ndim=3, extent=5, batches=2):
    """Distinct shuffled rows on both sides of zero, with the batch items interleaved."""
    grid = (batches, *[extent] * ndim)
    picks = rng.choice(np.prod(grid), min(count, np.prod(grid)), replace=False)
    rows = np.stack(np.unravel_index(picks, grid), axis=1) - [0, *[extent // 2] * ndim]
    return mx.array(rows, mx.int32)


def tensor(rng, channels=3, *, dtype=mx.float32, stride=1, **options):
    coords = cloud(rng, **options)
    counts = np.bincount(np.array(coords[:, 0]), minlength=options.get("batches", 2))
    feats = normal(rng, coords.shape[0], channels, dtype=dtype)
    return SparseTensor(coords, feats, stride, batch_counts=counts)


def line(values, stride=1):
    """``{x: value}`` as a one-channel tensor along the first of three axes."""
    coords = mx.array([[0, x, 0, 0] for x in values], mx.int32).reshape(-1, 4)
    return SparseTensor(coords, mx.array([[float(v)] for v in values.values()]), stride)


def as_line(x):
    return {row[1]: value for row, (value,) in zip(rows_of(x), x.feats.tolist(), strict=False)}


def padded(x, extra=3):
    """``x`` followed by padding that repeats its first row and holds NaN."""
    first = x.coords[:1] if x.capacity else mx.zeros((1, 1 + x.ndim), x.coords.dtype)
    coords = mx.concatenate([x.coords, *[first] * extra])
    feats = mx.concatenate([x.feats, mx.full((extra, x.channels), mx.nan, x.dtype)])
    count = mx.array([x.capacity])
    return SparseTensor(coords, feats, x.stride, batch_counts=x.batch_counts, active_rows=count)


@dataclass
class Kernel:
    size: tuple
    stride: tuple
    padding: tuple
    dilation: tuple
    region: object = "cube"

    @classmethod
    def of(cls, ndim=3, kernel_size=3, stride=1, padding=0, dilation=1, region="cube"):
        values = (kernel_size, stride, padding, dilation)
        return cls(*((v,) * ndim if isinstance(v, int) else tuple(v) for v in values), region)

    def offsets(self, transposed=False):
        if isinstance(self.region, str):
            taps = list(itertools.product(*map(range, self.size)))
            middle = [(k - 1) // 2 if k % 2 else 0 for k in self.size]
            if self.region == "cross":
                taps = [t for t in taps if np.count_nonzero(np.subtract(t, middle)) <= 1]
            taps = taps if transposed else np.subtract(taps, middle)
        else:
            taps = self.region
        return (np.array(taps) * self.dilation - self.padding).tolist()

    def fine(self, row, offset):
        return (row[0], *(c * s + o for c, s, o in zip(row[1:], self.stride, offset, strict=True)))

    def coarsened(self, rows):
        cells = ((r[0], *(c // s for c, s in zip(r[1:], self.stride, strict=True))) for r in rows)
        return list(dict.fromkeys(cells))

    def expanded(self, rows):
        cells = []
        for row, offset in itertools.product(rows, self.offsets()):
            parts = [divmod(c - o, s) for c, o, s in zip(row[1:], offset, self.stride, strict=True)]
            if not any(remainder for _, remainder in parts):
                cells.append((row[0], *(cell for cell, _ in parts)))
        return list(dict.fromkeys(cells))

    def generated(self, rows):
        return list(dict.fromkeys(self.fine(r, o) for r in rows for o in self.offsets(True)))

    def links(self, inputs, outputs, transposed=False):
        """``(K, outputs, inputs)``: 1 where a tap links two rows."""
        fine, coarse = (outputs, inputs) if transposed else (inputs, outputs)
        offsets, place = self.offsets(transposed), {row: n for n, row in enumerate(fine)}
        links = np.zeros((len(offsets), len(coarse), len(fine)))
        for (k, offset), (n, row) in itertools.product(enumerate(offsets), enumerate(coarse)):
            if self.fine(row, offset) in place:
                links[k, n, place[self.fine(row, offset)]] = 1
        return links.transpose(0, 2, 1) if transposed else links


def shifted(geometry):
    """The options of a forward kernel, which takes as a shift what the equation calls padding."""
    return {"shift" if name == "padding" else name: value for name, value in geometry.items()}


def gradients(function, *arrays):
    """The value, and the gradients of its product with fixed noise."""
    out = function(*arrays)
    noise = normal(np.random.default_rng(7), *out.shape, dtype=mx.bfloat16).astype(out.dtype)
    return out, *mx.vjp(function, list(arrays), [noise])[1]


def assert_matches(function, definition, *arrays, slack=1):
    """``function`` has the value and gradients of its definition in plain float64 MLX."""
    got = gradients(function, *arrays)
    with mx.stream(mx.cpu):
        want = gradients(definition, *(array.astype(mx.float64) for array in arrays))
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs, arrays[0].dtype, slack)


def exact(values):
    return mx.array(np.asarray(values), mx.float64)


def dense_conv(links, feats, weight):
    """``weight`` is ``(K, C_in, C_out)``."""
    if not links.size:
        return mx.zeros((links.shape[1], weight.shape[2]), mx.float64)
    return (exact(links) @ feats @ weight).sum(axis=0)


def dense_pool(links, feats, mode):
    member = links.sum(axis=0)
    count = member.sum(axis=1, keepdims=True)
    if not member.size:
        return mx.zeros((len(member), feats.shape[1]), mx.float64)
    if mode == "max":
        candidates = np.where(member[:, :, None] > 0, host(feats), -np.inf)
        winners = (candidates == candidates.max(axis=1, keepdims=True)) & (member[:, :, None] > 0)
        return (exact(winners / np.maximum(winners.sum(axis=1, keepdims=True), 1)) * feats).sum(1)
    return exact(member / np.maximum(count, 1) if mode == "avg" else member) @ feats
