"""Range and rANS coding of symbols, each under a distribution of its own.

These functions run at once, on the host. A stream is the same bytes on every machine, and decodes
only under bit-identical probabilities.
"""

import mlx.core as mx

from mlx_lattice.backend import entropy as _coders

__all__ = [
    "normalized_cdf",
    "range_decode",
    "range_decode_from_prob",
    "range_encode",
    "range_encode_from_prob",
    "rans_decode_from_prob",
    "rans_encode_from_prob",
]


def normalized_cdf(prob: mx.array) -> mx.array:
    """Turn probabilities into the integer CDFs that the coders use.

    Every symbol gets at least one of the 65,536 slots, so a symbol of probability 0 can still be
    coded. Probabilities are clamped to [0, 1] and not renormalised: the last symbol takes what
    the others leave.

    Args:
        prob: Finite floats of shape ``(N, A)``, with ``2 <= A < 65536``.

    Returns:
        int16 of shape ``(N, A + 1)``. Entries are stored modulo 2¹⁶, so each row ends in 0.
    """
    return _coders.make_cdf(_coders.probability_table(prob))


def range_encode(cdf: mx.array, symbols: mx.array) -> bytes:
    """Range-code ``symbols[i]`` under row ``i`` of ``cdf``.

    Args:
        cdf: Shape ``(N, A + 1)``, as `normalized_cdf` returns.
        symbols: Shape ``(N,)``, each in ``0..A-1``.

    Returns:
        The stream, with an 18-byte header.
    """
    return _coders.encode("range", _coders.cdf_table(cdf), symbols)


def range_decode(cdf: mx.array, stream: bytes) -> mx.array:
    """Invert `range_encode`.

    Args:
        cdf: The table that encoded the stream.
        stream: The whole stream, and nothing after it.

    Returns:
        int32 symbols of shape ``(N,)``.

    Raises:
        ValueError: The stream is foreign, truncated or too long, or does not fit the table.
    """
    return _coders.decode("range", _coders.cdf_table(cdf), stream)


def range_encode_from_prob(prob: mx.array, symbols: mx.array) -> bytes:
    """Range-code symbols under their probabilities, without building a table of CDFs.

    Args:
        prob: Shape ``(N, A)``, read as by `normalized_cdf`.
        symbols: Shape ``(N,)``, each in ``0..A-1``.

    Returns:
        The same bytes as ``range_encode(normalized_cdf(prob), symbols)``.
    """
    return _coders.encode("range", _coders.probability_table(prob), symbols)


def range_decode_from_prob(prob: mx.array, stream: bytes) -> mx.array:
    """Decode a stream from `range_encode_from_prob`, without building a table of CDFs.

    Args:
        prob: The ``(N, A)`` probabilities that encoded the stream.
        stream: The whole stream, and nothing after it.

    Returns:
        int32 symbols of shape ``(N,)``.

    Raises:
        ValueError: The stream is foreign, truncated or too long, or does not fit the table.
    """
    return _coders.decode("range", _coders.probability_table(prob), stream)


def rans_encode_from_prob(prob: mx.array, symbols: mx.array) -> bytes:
    """rANS-code ``symbols[i]`` under row ``i`` of ``prob``.

    Args:
        prob: Shape ``(N, A)``, read as by `normalized_cdf`.
        symbols: Shape ``(N,)``, each in ``0..A-1``.

    Returns:
        The stream, with an 18-byte header.
    """
    return _coders.encode("rans", _coders.probability_table(prob), symbols)


def rans_decode_from_prob(prob: mx.array, stream: bytes) -> mx.array:
    """Invert `rans_encode_from_prob`.

    Args:
        prob: The probabilities that encoded the stream.
        stream: The whole stream, and nothing after it.

    Returns:
        int32 symbols of shape ``(N,)``.

    Raises:
        ValueError: The stream is foreign, truncated or too long, or does not fit the table.
    """
    return _coders.decode("rans", _coders.probability_table(prob), stream)
