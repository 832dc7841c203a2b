"""A damaged stream is refused, or is exactly the encoding of the symbols that it decodes to."""

import numpy as np

from mlx_lattice.ops import entropy
from tests.fuzz.runner import mutate

BYTES = [*range(256), *[0, 1, 0x7F, 0x80, 0xFF] * 20]


def case(rng):
    numbers = np.random.default_rng(rng.getrandbits(32))
    alphabet = rng.choice([2, 3, 4, 5, 16, 17, 255, 4099])
    rows = rng.choice([0, 1, 3, 4, 9, 100 if alphabet < 1000 else 2])
    prob = numbers.random((rows, alphabet), np.float32) ** rng.choice([0, 1, 40])
    prob *= rng.choice([2 / alphabet, 1 / alphabet, 1, 0, -1, 1e38])
    symbols = numbers.integers(0, alphabet, rows, np.int32)
    coder = rng.choice(["range", "rans"])
    encode = getattr(entropy, f"{coder}_encode_from_prob")
    decode = getattr(entropy, f"{coder}_decode_from_prob")

    stream = encode(prob, symbols)
    assert decode(prob, stream).tolist() == symbols.tolist()
    kept = rng.choice([0, 10, 18, 18, 18])
    damaged = stream[:kept] + bytes(mutate(rng, stream[kept:], BYTES))
    if rng.random() < 0.1:
        prob = prob[::-1]
    try:
        decoded = decode(prob, damaged)
    except ValueError as error:
        assert "stream" in str(error)
        return "refused"
    assert encode(prob, decoded) == damaged
    return "accepted"
