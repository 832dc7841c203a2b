"""The entries of a table in CSR form, by the shaders of ``edges.metal``."""

import mlx.core as mx

from mlx_lattice.backend.metal.selfcheck import trusted
from mlx_lattice.backend.metal.shader import SIMD_WIDTH, Shader
from mlx_lattice.backend.structures import Entries

_COUNT = Shader("edges", "count_entries")
_LIST = Shader("edges", "list_entries")


def _count_entries(table: mx.array) -> mx.array:
    n_rows, width = table.shape
    return _COUNT(
        inputs=[table], sizes=[width], threads=(SIMD_WIDTH, n_rows), outputs=[((n_rows,), mx.int32)]
    )[0]


def count_entries(table: mx.array) -> mx.array:
    return trusted("count_entries", (_COUNT,), _count_entries)(table)


def _list_entries(table: mx.array, offsets: mx.array, capacity: int) -> Entries:
    n_rows, width = table.shape
    return Entries(
        *_LIST(
            inputs=[table, offsets],
            sizes=[width, capacity],
            threads=(SIMD_WIDTH, n_rows),
            outputs=[((capacity,), mx.int32)] * 3,
            fill=0,
        )
    )


def list_entries(table: mx.array, offsets: mx.array, capacity: int) -> Entries:
    return trusted("list_entries", (_LIST,), _list_entries)(table, offsets, capacity)
