"""The names and units of columns, as a table's header or the option ``--columns`` gives them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_lattice.io.names import AXES, has_axes, is_axis, standard_names
from mlx_lattice.io.units import ANY_UNIT, Units, both_units, unit_named

ColumnNames = str | Sequence[str] | None

BRACKETS = re.compile(r"\s*(\([^()]{0,40}\)|\[[^\[\]]{0,40}\])")
_UNIT_SUFFIX = re.compile(rf"(.+?)([\s_/.-]+(?:in\s+)?(?:{ANY_UNIT}))", re.IGNORECASE)
ASK_FOR_COLUMNS = "name the columns with --columns (columns= in Python), such as x,y,z,intensity"


@dataclass(frozen=True)
class Headings:
    """What stands above each column.

    Attributes:
        names: In lower case and without units. A column that has none has an empty one.
        notes: What follows each name, such as ``" (ft)"``.
    """

    names: tuple[str, ...]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Headings":
        """Split each heading, such as ``X (ft)`` or ``easting_m``."""
        names = [" ".join(BRACKETS.sub("", cell).split()).lower() for cell in cells]
        notes = ["".join(found[0] for found in BRACKETS.finditer(cell)) for cell in cells]
        if not has_axes(names):
            for index, name in enumerate(names):
                if (parts := _UNIT_SUFFIX.fullmatch(name)) and is_axis(parts[1]):
                    names[index], notes[index] = parts[1], parts[2] + notes[index]
        return cls(tuple(names), tuple(notes))

    def __len__(self) -> int:
        return len(self.names)

    def filled(self) -> list[str]:
        """The names, with ``column_N`` for the missing ones."""
        return [name or f"column_{index}" for index, name in enumerate(self.names, 1)]

    def repeated(self) -> str | None:
        """A name that two columns have."""
        names = self.filled()
        return next((name for index, name in enumerate(names) if name in names[:index]), None)

    def units(self, notes: Sequence[str] | None = None) -> Units | None:
        """The units that the notes give the axes. ``notes`` may come from another line."""
        standard = standard_names(self.names)
        pairs = zip(self.names, self.notes if notes is None else notes, strict=False)
        found = {standard[name]: unit_named(note.strip(" \r\n()[]_/-")) for name, note in pairs}
        x, y, z = map(found.get, AXES)
        if x and y and x != y:
            raise ValueError(f"its x has the unit '{x}', and its y '{y}'; give both one unit")
        return both_units(x or y, z)


def given_headings(columns: ColumnNames) -> Headings | None:
    """The columns that a user has named, in a list or between commas. ``_`` leaves one unnamed."""
    if columns is None:
        return None
    cells = list(columns) if not isinstance(columns, str) else [columns]
    if len(cells) == 1:
        cells = re.split("[,;]", cells[0]) if re.search("[,;]", cells[0]) else cells[0].split()
    headings = Headings.of(["" if cell.strip() == "_" else cell for cell in cells])
    if not has_axes(headings.names) or headings.repeated():
        raise ValueError(
            f"--columns is {','.join(cells)!r}; name each column once, x, y and z among them, "
            "as in x,y,z,red,green,blue."
        )
    return headings


def require_width(headings: Headings, width: int) -> None:
    """Refuse names that are not one for each column."""
    if len(headings) != width:
        raise ValueError(
            f"it has {width} columns, and --columns names {len(headings)}; name each, with _ for "
            "one that needs no name"
        )
