"""Clouds in pickles of version 1, which hold a header of laspy's or a whole file of plyfile's."""

import tempfile
from dataclasses import replace
from pathlib import Path

from mlx_lattice.io.formats import las, ply
from mlx_lattice.io.table import Layout


def current_layout(layout: Layout) -> Layout:
    """The layout with its format's details as that format keeps them now."""
    details, library = layout.details, type(layout.details).__module__.partition(".")[0]
    if library == "laspy":
        return replace(layout, details=las.header_from_laspy(details))
    if library == "plyfile":
        with tempfile.TemporaryDirectory() as folder:
            details.write(str(path := Path(folder, "old.ply")))
            return replace(layout, details=ply.detached(ply.read(path).whole()).details)
    return layout
