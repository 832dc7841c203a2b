"""What the frozen records of coordinates share."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_lattice.core._checks import require_array, validate_coords, validate_count


def check_vector(value: Any, length: int | None, name: str) -> None:
    """Refuse all but an int32 vector, of ``length`` unless that is None."""
    require_array(value, name)
    if value.dtype != mx.int32 or value.ndim != 1 or length not in (None, value.shape[0]):
        raise ValueError(
            f"{name} must be int32 with shape ({'N' if length is None else length},), "
            f"got {value.dtype} with shape {value.shape}."
        )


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
