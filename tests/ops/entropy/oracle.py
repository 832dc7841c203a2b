"""The stream formats, a bit or a byte at a time, as their definitions read."""

import math
import struct

import numpy as np


def cdf(prob):
    alphabet = prob.shape[1]
    spare = 65536 - alphabet
    rows = []
    for row in np.clip(prob.astype(np.float32), 0, 1):
        total, bounds = np.float32(0), []
        for j, p in enumerate(row):
            bounds.append(min(math.floor(float(total * np.float32(spare)) + 0.5), spare) + j)
            total += p
        rows.append([*bounds, 65536])
    return np.array(rows, np.int64).reshape(-1, alphabet + 1)


def _header(magic, table):
    return magic + struct.pack("<II", len(table), table.shape[1] - 1)


def range_stream(table, symbols):
    half, quarter = 2**31, 2**30
    low, high, pending, bits = 0, 2**32 - 1, 0, []
    for row, symbol in zip(table.tolist(), symbols, strict=True):
        width = high - low + 1
        low, high = low + width * row[symbol] // 65536, low + width * row[symbol + 1] // 65536 - 1
        while True:
            if high < half or low >= half:
                bit = int(low >= half)
                bits += [bit] + [1 - bit] * pending
                pending, drop = 0, bit * half
            elif low >= quarter and high < 3 * quarter:
                pending, drop = pending + 1, quarter
            else:
                break
            low, high = 2 * (low - drop), 2 * (high - drop) + 1
    bit = int(low >= quarter)
    bits += [bit] + [1 - bit] * (pending + 1)
    return _header(b"MLXGERNG01", table) + np.packbits(bits).tobytes()


def rans_stream(table, symbols):
    state, emitted = 2**23, []
    for row, symbol in reversed(list(zip(table.tolist(), symbols, strict=True))):
        frequency = row[symbol + 1] - row[symbol]
        while state >= 2**15 * frequency:
            state, byte = divmod(state, 256)
            emitted.append(byte)
        state = state // frequency * 65536 + state % frequency + row[symbol]
    return _header(b"MLXGERNS01", table) + struct.pack("<I", state) + bytes(reversed(emitted))
