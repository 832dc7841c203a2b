"""The fields that a LAS file adds to its point format, as its Extra Bytes records describe them.

laspy reads only the first such record, ignores no-data values, and misstates ranges on writing.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from mlx_lattice.io.formats.las._header import Header, Key, Record
from mlx_lattice.io.lines import KEEP_BYTES
from mlx_lattice.io.table import holds, require_numbers

_KEY: Key = (b"LASF_Spec", 4)
_SIZE = 192
_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
# Each optional value of a description, with its bit in the options and its place.
_OPTIONS = {
    "no_data": (1, 40),
    "min": (2, 64),
    "max": (4, 88),
    "scale": (8, 112),
    "offset": (16, 136),
}
UNDESCRIBED = "ExtraBytes"


@dataclass(frozen=True)
class Extra:
    """One field, by the bytes that describe it."""

    data: bytes

    @classmethod
    def new(cls, name: str, kind: int, options: int = 0) -> "Extra":
        """A description without any optional value."""
        return cls(
            (bytes([0, 0, kind, options]) + name.encode(errors=KEEP_BYTES)).ljust(_SIZE, b"\0")
        )

    @classmethod
    def holding(cls, name: str, values: np.ndarray) -> "Extra":
        """A new field for these values."""
        require_numbers({name: values}, "LAS")
        width = values.shape[1] if values.ndim > 1 else 1
        if not 1 <= width <= 3 or len(name.encode(errors=KEEP_BYTES)) > 32:
            raise ValueError(f"LAS cannot hold field '{name}': at most 3 columns and 32 letters")
        kind = "f4" if values.dtype == np.float16 else values.dtype.str[1:]
        return cls.new(name, _TYPES.index(kind) + 1 + len(_TYPES) * (width - 1))

    @property
    def name(self) -> str:
        """As the file has it."""
        return self.data[4:36].partition(b"\0")[0].decode(errors=KEEP_BYTES)

    @property
    def dtype(self) -> np.dtype:
        """Of one point's stored value. Type 0 is as many plain bytes as the options say."""
        more, index = divmod(self.data[2] - 1, len(_TYPES))
        kind, width = (_TYPES[index], more + 1) if self.data[2] else ("u1", self.data[3])
        return np.dtype((f"<{kind}", (width,) * (width != 1)))

    def _wide_type(self, name: str) -> str:
        return "<f8" if name in ("scale", "offset") else f"<{self.dtype.base.kind}8"

    def option(self, name: str) -> np.ndarray | None:
        """An optional value, for each of the field's columns."""
        bit, place = _OPTIONS[name]
        if not self.data[2] or not self.data[3] & bit:
            return None
        return np.frombuffer(self.data, self._wide_type(name), (*self.dtype.shape, 1)[0], place)

    def is_missing(self, stored: np.ndarray) -> np.ndarray:
        """A mask of the values that stand for no data."""
        if (no_data := self.option("no_data")) is None:
            return np.zeros(stored.shape, bool)
        with np.errstate(over="ignore"):
            return stored == (no_data.astype(stored.dtype) if stored.dtype.kind == "f" else no_data)

    def _scaling(self) -> tuple[np.ndarray | float, np.ndarray | float] | None:
        scale, offset = self.option("scale"), self.option("offset")
        if scale is None and offset is None:
            return None
        return 1.0 if scale is None else scale, 0.0 if offset is None else offset

    @property
    def is_integer(self) -> bool:
        """Whether its values are integers, as long as none is missing."""
        return self.dtype.base.kind != "f" and self._scaling() is None

    def values(self, stored: np.ndarray, *, has_gaps: bool) -> np.ndarray:
        """What stored values mean. Integers stay integers in a file that has no gaps in them."""
        scaling = self._scaling()
        values = stored * scaling[0] + scaling[1] if scaling else stored
        if self.option("no_data") is None or (self.is_integer and not has_gaps):
            return values
        return np.where(self.is_missing(stored), np.nan, values)

    def stored(self, values: np.ndarray) -> np.ndarray | None:
        """The inverse of :meth:`values`, or ``None`` if the field cannot hold them all."""
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if values.dtype.kind not in "fiu" or values.shape[1:] != self.dtype.shape:
            return None
        base, no_data, gaps = self.dtype.base, self.option("no_data"), np.isnan(values)
        with np.errstate(all="ignore"):
            if scaling := self._scaling():
                exact = (values - scaling[1]) / scaling[0]
                values = exact.astype(base) if base.kind == "f" else np.rint(exact)
                if not np.allclose(values, exact, rtol=1e-9, atol=1e-3, equal_nan=True):
                    return None
            if not holds(base, values if no_data is None else values[~gaps]):
                return None
            stored = values.astype(base)
            if no_data is not None:
                stored = np.where(gaps, no_data.astype(base), stored)
        is_gap = self.is_missing(stored) | np.isnan(stored)
        return stored if np.array_equal(is_gap, gaps) else None

    def extremes(self, stored: np.ndarray) -> np.ndarray:
        """A few of the stored rows, which have each column's least and greatest real value."""
        if not len(stored) or (self.option("min") is None and self.option("max") is None):
            return stored[:0].copy()
        real = np.ma.masked_array(stored, self.is_missing(stored) | np.isnan(stored))
        return stored[np.append(real.argmin(axis=0), real.argmax(axis=0))]

    def with_range(self, stored: np.ndarray, *, is_changed: bool) -> "Extra":
        """A copy whose range is true of these values. An untouched field may state a wider one."""
        stated = {k: v for k in ("min", "max") if (v := self.option(k)) is not None}
        real = np.ma.masked_array(stored, self.is_missing(stored) | np.isnan(stored))
        data = bytearray(self.data)
        if not stated or not real.count(axis=0).all():
            data[3] &= ~sum(_OPTIONS[name][0] for name in stated if is_changed)
            return Extra(bytes(data))
        found = {"min": real.min(axis=0), "max": real.max(axis=0)}
        is_false = (stated.get("min", found["min"]) > found["min"]).any()
        is_false |= (stated.get("max", found["max"]) < found["max"]).any()
        for name in stated if is_changed or is_false else ():
            value = np.asarray(found[name], self._wide_type(name)).tobytes()
            data[_OPTIONS[name][1] : _OPTIONS[name][1] + len(value)] = value
        return Extra(bytes(data))


def _descriptions(records: list[bytes]) -> list[Extra]:
    """Up to the first of an unknown type, whose size would be needed to place the rest."""
    every = (Extra(data[i : i + _SIZE]) for data in records for i in range(0, len(data), _SIZE))
    whole = (extra for extra in every if len(extra.data) == _SIZE)
    return list(takewhile(lambda extra: extra.data[2] <= 3 * len(_TYPES), whole))


def _size(extras: list[Extra]) -> int:
    return sum(extra.dtype.itemsize for extra in extras)


def read_extras(header: Header, room: int) -> tuple[list[Extra], int]:
    """The fields in the ``room`` bytes after the standard ones, and how many are described."""
    records = header.find(_KEY)
    # A writer that adds a field may add a record, or repeat the old one within the new.
    every = _descriptions(records)
    distinct = list({extra.name: extra for extra in every}.values())
    readings = every, distinct, _descriptions(records[:1])
    # A record of more bytes than a point has is invalid: any of its fields may be the missing one.
    extras = next((reading for reading in readings if _size(reading) <= room), [])
    count, room = len(extras), room - _size(extras)
    while room:
        extras.append(Extra.new(UNDESCRIBED, 0, min(room, 255)))
        room -= min(room, 255)
    return extras, count


def with_extras(header: Header, extras: list[Extra]) -> Header:
    """A header that describes these fields in one record, which is all that most readers read."""
    if not extras:
        return header.without(*_KEY)
    olds = [record for record in (*header.records, *header.late_records) if record.key == _KEY]
    old = olds[0] if olds else Record(*_KEY, b"", b"Extra Bytes Record")
    place = header.records.index(old) if old in header.records else len(header.records)
    header = header.without(*_KEY)
    record = replace(old, data=b"".join(extra.data for extra in extras))
    return replace(header, records=(*header.records[:place], record, *header.records[place:]))
