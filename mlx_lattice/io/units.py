"""The length units that a LAS header declares, as WKT, GeoTIFF keys or EPSG codes."""

import functools
import math
import re
from typing import Any

from mlx_lattice._util.extras import require

METRES_PER_UNIT = {
    "metre": 1.0,
    "foot": 0.3048,
    "US survey foot": 1200 / 3937,
    "kilometre": 1000.0,
    "centimetre": 0.01,
    "millimetre": 0.001,
}

_MODEL_TYPE, _GEOGRAPHIC, _LINEAR_UNITS, _VERTICAL_UNITS = 1024, 2, 3076, 4099
_PROJECTED_SYSTEM, _VERTICAL_SYSTEM = 3072, 4096
_EPSG_UNITS = {
    9001: "metre",
    9002: "foot",
    9003: "US survey foot",
    9036: "kilometre",
    1033: "centimetre",
    1025: "millimetre",
}
_UNIT = re.compile(r'\b(?:LENGTH|ANGLE)?UNIT\s*\[\s*"([^"]*)"\s*,\s*(\d*\.?\d+(?:[eE][-+]?\d+)?)')


def _feet(text: str) -> str | None:
    if re.search(r"ftUS|US.survey.f|foot.US", text, re.IGNORECASE):
        return "US survey foot"
    return "foot" if re.search(r"\(ft\)|(?<![a-z])f(oo|ee)t(?![a-z])", text, re.I) else None


def _unit_name(name: str, metres: float) -> str:
    if name.lower().startswith("degree"):
        return "degree"
    known = (k for k, v in METRES_PER_UNIT.items() if math.isclose(v, metres, rel_tol=1e-7))
    return _feet(name) or next(known, name)


@functools.cache
def _unit_of_system(code: int | None, *, vertical: bool = False) -> str | None:
    """The unit of the coordinate system with this EPSG code, if the registry has it."""
    if not code:
        return None
    pyproj = require("pyproj", extra="io")
    try:
        system = pyproj.CRS.from_epsg(code)
    except pyproj.exceptions.CRSError:
        return None
    # Old files give a datum's code for the height, and some of those now name projections.
    if vertical and not system.is_vertical:
        return None
    axis = system.axis_info[-1 if vertical else 0]
    return _unit_name(axis.unit_name, axis.unit_conversion_factor)


def _last_unit(wkt: str) -> str | None:
    """A system's own unit follows those of the systems that it is built on."""
    units = _UNIT.findall(wkt)
    return _unit_name(units[-1][0], float(units[-1][1])) if units else None


def declared_units(header: Any) -> tuple[str, str] | None:
    """The horizontal and the vertical unit, or ``None`` if the header names none."""
    records = {type(vlr).__name__: vlr for vlr in [*header.vlrs, *(header.evlrs or ())]}
    horizontal = vertical = None
    if wkt := records.get("WktCoordinateSystemVlr"):
        plane, *rest = re.split(r"\bVERT_?CR?S\s*\[", wkt.string, maxsplit=1)
        horizontal, vertical = _last_unit(plane), _last_unit("".join(rest))
    if horizontal is None and (directory := records.get("GeoKeyDirectoryVlr")):
        keys = {key.id: key.value_offset for key in directory.geo_keys}
        horizontal, vertical = (
            _EPSG_UNITS.get(keys.get(key, 0)) for key in (_LINEAR_UNITS, _VERTICAL_UNITS)
        )
        if keys.get(_MODEL_TYPE) == _GEOGRAPHIC:
            horizontal = "degree"
        elif horizontal is None and (citation := records.get("GeoAsciiParamsVlr")):
            horizontal = _feet(" ".join(citation.strings))
        horizontal = horizontal or _unit_of_system(keys.get(_PROJECTED_SYSTEM))
        vertical = vertical or _unit_of_system(keys.get(_VERTICAL_SYSTEM), vertical=True)
    if horizontal is None and vertical is None:
        return None
    return horizontal or "metre", vertical or horizontal or "metre"
