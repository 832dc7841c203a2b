"""A LAS point record as named fields: the standard ones through laspy, and the extra ones."""

from collections.abc import Collection
from typing import Any

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.formats.las._extra_bytes import Extra, read_extras
from mlx_lattice.io.formats.las._header import Header
from mlx_lattice.io.names import AXES, standard_names
from mlx_lattice.io.table import Columns, holds

# Prefix of an extra field that stands in for a standard one too narrow for its values.
_OVERFLOW = "exact_"
_LAST_FORMAT = 10


class Fields:
    """The layout of a file's point records.

    Attributes:
        header: The header that it came from.
        standard: The names of the standard fields, without the coordinates.
        extras: The extra fields, each under a name that no other field has.
    """

    def __init__(self, header: Header) -> None:
        if header.point_format > _LAST_FORMAT:
            raise ValueError(f"it has the unknown point format {header.point_format}")
        self._laspy = require("laspy", extra="io")
        self.header, self._format = header, self._laspy.PointFormat(header.point_format)
        self.standard: list[str] = list(self._format.dimension_names)[3:]
        if (room := header["point_size"] - self._format.size) < 0:
            raise ValueError(
                f"its points have {header['point_size']} bytes, and point format "
                f"{header.point_format} needs {self._format.size}"
            )
        extras, self._described = read_extras(header, room)
        self.extras: dict[str, Extra] = {}
        for extra in extras:
            self._add(extra)

    def _add(self, extra: Extra) -> None:
        name = extra.name
        if name.startswith(_OVERFLOW) and name.removeprefix(_OVERFLOW) in self.standard:
            name = name.removeprefix(_OVERFLOW)
        elif name in (*AXES, *self.standard, ""):
            name = f"extra_{name}".rstrip("_")
        names = (name, *(f"{name}_{number}" for number in range(2, len(self.extras) + 2)))
        self.extras[next(name for name in names if name not in self.extras)] = extra

    @property
    def described(self) -> list[str]:
        """The extra fields to describe: bytes at the end that the source left unnamed stay so."""
        return list(self.extras)[: self._described]

    @property
    def dtype(self) -> np.dtype:
        """Of one record. An extra field is there under :meth:`slot`."""
        extras = [(self.slot(name), extra.dtype) for name, extra in self.extras.items()]
        return np.dtype([*self._format.dtype().descr, *extras])

    @property
    def extra_bytes(self) -> int:
        """How much longer a record is than its point format's."""
        return self.dtype.itemsize - self._format.size

    @staticmethod
    def slot(name: str) -> str:
        """An extra field's name in a record, which none of laspy's can be."""
        return f"extra {name}"

    def points(self, records: np.ndarray) -> Any:
        """A view of records in which laspy unpacks the standard fields."""
        return self._laspy.PackedPointRecord(records, self._format)

    def own_name(self, name: str) -> str:
        """The field that reads as ``name``, such as an extra ``Red`` for ``red``."""
        ours = standard_names([*AXES, *self.standard, *self.extras])
        return name if name in ours else next((k for k in ours if ours[k] == name), name)

    def columns(self, records: np.ndarray, with_gaps: Collection[str]) -> Columns:
        """The values in some records. ``with_gaps`` names the integer fields that need NaN."""
        scaling = zip(AXES, self.header["scales"], self.header["offsets"], strict=True)
        columns = {axis: records[axis.upper()] * scale + offset for axis, scale, offset in scaling}
        points = self.points(records)
        columns.update({name: np.asarray(points[name]) for name in self.standard})
        for name, extra in self.extras.items():
            if extra.dtype.itemsize:
                columns[name] = extra.values(records[self.slot(name)], has_gaps=name in with_gaps)
        return columns

    def fits(self, name: str, values: np.ndarray) -> bool:
        """Whether there is such a field, and it holds these values exactly."""
        if name in self.extras:
            return self.extras[name].stored(values) is not None
        if name not in self.standard or values.shape[1:] not in ((), (1,)):
            return False
        dimension = self._format.dimension_by_name(name)
        if dimension.kind.name != "BitField":
            return holds(dimension.dtype, values)
        return holds(np.uint8, values) and bool((values <= dimension.max).all())

    def require_classes(self, name: str, values: np.ndarray) -> None:
        """Refuse classes that an existing field cannot hold."""
        if self.fits(name, values):
            return
        wrong = next(row[0] for row in values[:, None] if not self.fits(name, row))
        if name in self.extras:
            limit = f"the field '{name}' is declared in a way that cannot hold"
        else:
            dimension = self._format.dimension_by_name(name)
            limit = (
                f"'{name}' in LAS point format {self.header.point_format} holds whole numbers "
                f"from {dimension.min} to {dimension.max}, not"
            )
        raise ValueError(
            f"{limit} class {wrong}; store the classes in another field (--out-field prediction) "
            "or another format, such as .ply"
        )

    def make_room(self, name: str, values: np.ndarray) -> None:
        """Add a field for these values, or widen the one that is too narrow for them."""
        if self.fits(name, values):
            return
        if name not in self.standard and name in self._format.dtype().names:
            raise ValueError(f"LAS keeps the field name '{name}' for itself; rename the field")
        # A float intensity, say: keep it whole, and let the reader give the name back.
        stored_as = _OVERFLOW + name if name in self.standard else name
        self.extras[name] = Extra.holding(stored_as, values)
        self._described = len(self.extras)

    def assign(self, records: np.ndarray, name: str, values: np.ndarray) -> None:
        """Store one column, which must fit."""
        if name in AXES:
            scale, offset = (self.header[key][AXES.index(name)] for key in ("scales", "offsets"))
            cells = np.rint((values.astype(np.float64) - offset) / scale)
            if not holds(np.int32, cells):
                raise ValueError(f"its {name} is too far from the source's offset for its scale")
            records[name.upper()] = cells
        elif name in self.extras:
            if (stored := self.extras[name].stored(values)) is None:
                raise ValueError(
                    f"the field '{name}' is declared in a way that cannot hold its values"
                )
            records[self.slot(name)] = stored
        elif len(records):
            is_bits = self._format.dimension_by_name(name).kind.name == "BitField"
            self.points(records)[name] = values.reshape(-1).astype(
                np.uint8 if is_bits else values.dtype
            )
