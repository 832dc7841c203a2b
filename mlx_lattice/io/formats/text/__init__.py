"""Text tables: .xyz, .txt, .csv, .tsv, .asc and .pts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mlx_lattice.io.cloud import with_ranges
from mlx_lattice.io.formats.text._dialect import is_table as is_table
from mlx_lattice.io.formats.text._rows import read_columns
from mlx_lattice.io.formats.text._survey import survey
from mlx_lattice.io.formats.text._writing import copy as copy, write as write
from mlx_lattice.io.headings import Headings
from mlx_lattice.io.pieces import Pieces
from mlx_lattice.io.table import Layout, Table


def read(path: Path, headings: Headings | None = None) -> Pieces:
    found = survey(path, headings)

    def tables() -> Iterator[Table]:
        for columns in read_columns(path, found.dialect, found.kinds):
            yield Table({name: columns[index] for index, name in found.names.items()})

    layout = Layout("text", found.dialect.separator, units=found.dialect.units)
    return Pieces(tables, with_ranges(replace(found.sample, layout=layout)), found.count)
