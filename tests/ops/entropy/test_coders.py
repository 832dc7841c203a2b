import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.ops import entropy
from tests.ops.entropy import oracle

FIXTURES = Path(__file__).parents[2] / "fixtures" / "entropy"
PROB = [[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4], [0.25] * 4]

each_coder = pytest.mark.parametrize("coder", ["range", "rans"])


def encode(coder, prob, symbols):
    return getattr(entropy, f"{coder}_encode_from_prob")(prob, symbols)


def decode(coder, prob, stream):
    return getattr(entropy, f"{coder}_decode_from_prob")(prob, stream)


def message(rows, alphabet, seed=0, concentration=0.3):
    rng = np.random.default_rng(seed)
    prob = rng.dirichlet(np.full(alphabet, concentration), rows).astype(np.float32)
    return mx.array(prob), mx.array(rng.integers(0, alphabet, rows), dtype=mx.int32)


def test_known_tables_and_streams():
    prob, symbols = mx.array(PROB), mx.array([0, 3, 2])
    cdf = entropy.normalized_cdf(prob)
    assert cdf.dtype == mx.int16
    assert cdf.view(mx.uint16).tolist() == [
        [0, 26214, 45874, 58982, 0],
        [0, 6554, 19662, 39322, 0],
        [0, 16384, 32768, 49152, 0],
    ]
    sizes = "03000000 04000000"
    assert entropy.range_encode(cdf, symbols) == b"MLXGERNG01" + bytes.fromhex(f"{sizes} 54")
    assert encode("rans", prob, symbols) == b"MLXGERNS01" + bytes.fromhex(f"{sizes} 9c20840c")


@each_coder
@pytest.mark.parametrize(
    ("rows", "alphabet"),
    [(0, 4), (1, 2), (301, 2), (202, 3), (203, 5), (200, 16), (99, 19), (30, 256), (2, 65535)],
)
def test_streams_equal_the_definition_and_round_trip(coder, rows, alphabet):
    prob, symbols = message(rows, alphabet)
    table = oracle.cdf(np.array(prob))
    stream = encode(coder, prob, symbols)
    assert stream == getattr(oracle, f"{coder}_stream")(table, symbols.tolist())
    decoded = decode(coder, prob, stream)
    assert decoded.dtype == mx.int32
    assert decoded.tolist() == symbols.tolist()
    if coder == "range":
        for cdf in (entropy.normalized_cdf(prob), mx.array(table, dtype=mx.int32)):
            assert entropy.range_encode(cdf, symbols) == stream
            assert entropy.range_decode(cdf, stream).tolist() == symbols.tolist()


def test_cdf_clamps_and_does_not_renormalise():
    rng = np.random.default_rng(1)
    prob = (rng.normal(size=(400, 7)) * 10.0 ** rng.integers(-6, 2, (400, 1))).astype(np.float32)
    prob[:3] = [[0] * 7, [3e38] * 7, [1e-42, -0.0, 0.5, -3e38, 0.5, 0.5, 0.5]]
    cdf = entropy.normalized_cdf(mx.array(prob))
    np.testing.assert_array_equal(cdf.view(mx.uint16), oracle.cdf(prob) % 65536)


def test_cdf_rounds_halves_up_and_nothing_below():
    # With 32,768 symbols the scale is a power of two, so these products are exact.
    prob = np.zeros((3, 32768), np.float32)
    prob[:, 0] = np.array([np.nextafter(np.float32(0.5), 0), 0.5, 2.5]) / 32768
    assert entropy.normalized_cdf(mx.array(prob))[:, 1].tolist() == [1, 2, 4]


def test_a_long_underflow_run():
    # The middle symbol keeps the interval astride one half, so no bit settles until the end.
    table = np.tile([0, 16384, 49152, 65536], (200, 1))
    for last in (0, 1, 2):
        symbols = [1] * 199 + [last]
        stream = entropy.range_encode(mx.array(table), mx.array(symbols))
        assert stream == oracle.range_stream(table, symbols)
        assert entropy.range_decode(mx.array(table), stream).tolist() == symbols


@each_coder
def test_stored_streams_decode(coder):
    stored = mx.load(str(FIXTURES / "message.safetensors"))
    stream = (FIXTURES / f"{coder}_v1.bin").read_bytes()
    assert decode(coder, stored["prob"], stream).tolist() == stored["symbols"].tolist()
    assert encode(coder, stored["prob"], stored["symbols"]) == stream


@each_coder
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_narrow_floats_and_views(coder, dtype):
    prob, symbols = message(50, 6)
    narrow = prob.astype(dtype)
    expected = encode(coder, mx.contiguous(narrow.astype(mx.float32)[::-1]), symbols)
    assert encode(coder, mx.contiguous(narrow.T).T[::-1], symbols.astype(mx.int64)) == expected
    uniform = mx.broadcast_to(mx.full((6,), 1 / 6), (50, 6))
    assert decode(coder, uniform, encode(coder, uniform, symbols)).tolist() == symbols.tolist()


@each_coder
def test_every_truncation_and_extension_is_refused(coder):
    for seed in range(20):
        prob, symbols = message(40, 4, seed)
        stream = encode(coder, prob, symbols)
        for length in range(len(stream)):
            with pytest.raises(ValueError, match=r"truncated|trailing"):
                decode(coder, prob, stream[:length])
        with pytest.raises(ValueError, match="1 trailing bytes"):
            decode(coder, prob, stream + b"\0")


@each_coder
def test_foreign_streams_are_named(coder):
    prob, symbols = message(5, 4)
    stream = encode(coder, prob, symbols)
    other = encode("rans" if coder == "range" else "range", prob, symbols)
    huge = stream[:10] + struct.pack("<II", 2**32 - 1, 4) + stream[18:]
    for given, fragment in [
        (other, "use the .* decoder"),
        (b"PK\x03\x04" + stream, "wrong magic"),
        (stream[:8] + b"02" + stream[10:], "version 02.*Upgrade"),
        (huge, "4294967295 symbols"),
        (stream.hex(), "must be bytes"),
    ]:
        with pytest.raises(ValueError, match=fragment):
            decode(coder, prob, given)


@each_coder
@pytest.mark.parametrize(
    ("prob", "symbols", "fragment"),
    [
        ([[0.5, 0.5], [0.5, float("nan")]], [0, 0], r"prob\[1, 1\] is non-finite"),
        ([[0.2, 0.2, float("-inf"), 0.2]], [0], r"prob\[0, 2\] is non-finite"),
        ([[1.0]], [0], "at least 2"),
        ([0.5, 0.5], [0], r"shape \(N, A\)"),
        ([[1, 0]], [0], "float32 or float16"),
        (PROB, [0, 1], r"shape \(3,\)"),
        (PROB, [0, 4, 0], r"symbols\[1\] is 4"),
        (PROB, [0, 0, -1], r"symbols\[2\] is -1"),
        (PROB, [2**32, 0, 0], r"symbols\[0\] is 4294967296"),
        (PROB, [0, 0.5, 0], r"symbols\[1\] is 0.5"),
    ],
)
def test_bad_arguments(coder, prob, symbols, fragment):
    with pytest.raises(ValueError, match=fragment):
        encode(coder, np.array(prob), np.array(symbols))


@pytest.mark.parametrize(
    ("row", "fragment"),
    [
        ([1, 5, 9, 0], "start at 0"),
        ([0, 5, 5, 0], "strictly increasing"),
        ([0, 5, 0, 0], "strictly increasing"),
        ([0, 5, 9, 100], "final 0"),
        ([0, 5, 9, 131072], "scale"),
    ],
)
def test_bad_cdf_rows(row, fragment):
    with pytest.raises(ValueError, match=fragment):
        entropy.range_encode(mx.array([row]), mx.array([0]))


def test_traced_arrays_are_an_error():
    with pytest.raises(ValueError, match="eval"):
        mx.compile(entropy.normalized_cdf)(mx.array(PROB))


@each_coder
def test_threads_share_a_table(coder):
    prob, symbols = message(20_000, 16)
    mx.eval(prob, symbols)
    with ThreadPoolExecutor(4) as pool:
        streams = set(pool.map(lambda _: encode(coder, prob, symbols), range(8)))
    assert streams == {encode(coder, prob, symbols)}
