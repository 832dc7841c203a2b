"""What the frozen records of coordinates share."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_lattice.engine.checks import validate_coords, validate_count


@dataclass(frozen=True, eq=False)
class CountedRows:
    """Coordinates with their active count."""

    coords: mx.array
    active_rows: mx.array

    def __post_init__(self) -> None:
        validate_coords(self.coords, ndim=None)
        validate_count(self.active_rows)

    @property
    def capacity(self) -> int:
        """The rows of ``coords``, padding included."""
        return self.coords.shape[0]

    @property
    def active_count(self) -> mx.array:
        """Another name for ``active_rows``."""
        return self.active_rows
