"""The units of a LAS file's coordinate system, which pyproj reads from WKT or EPSG codes."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.formats.las._header import FIRST_NEW_FORMAT, Header, Record
from mlx_lattice.io.units import FEET, METRES_PER_UNIT, Units, both_units, unit_named, unit_of_size

_USER = b"LASF_Projection"
# libLAS wrote its WKT under a name of its own.
_LIBLAS = b"liblas"
_WKT, _KEYS, _DOUBLES, _TEXTS = 2112, 34735, 34736, 34737
_WKT_BIT = 16
# GeoTIFF's keys.
_MODEL_TYPE, _CITATION, _GEODETIC_SYSTEM, _GEODETIC_UNIT = 1024, 1026, 2048, 2052
_PROJECTED_SYSTEM, _PROJECTED_CITATION, _PROJECTION = 3072, 3073, 3074
_UNIT, _UNIT_SIZE = 3076, 3077
_VERTICAL_SYSTEM, _VERTICAL_CITATION, _VERTICAL_UNIT = 4096, 4097, 4099
# Its model types.
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3


class _Found(NamedTuple):
    horizontal: str | None = None
    vertical: str | None = None


def _pyproj() -> ModuleType:
    return require("pyproj", extra="io")


@functools.lru_cache(maxsize=64)
def _of_system(system: str | int | None) -> _Found | None:
    """The units of a WKT or an EPSG code, or ``None`` if pyproj does not know it."""
    if not system:
        return None
    pyproj = _pyproj()
    try:
        crs = (
            pyproj.CRS.from_epsg(system) if isinstance(system, int) else pyproj.CRS.from_wkt(system)
        )
    except pyproj.exceptions.CRSError:
        return None
    found: dict[bool, str] = {}
    for axis in crs.axis_info:
        is_vertical = axis.direction in ("up", "down")
        length = unit_of_size(axis.unit_conversion_factor, axis.unit_name)
        found.setdefault(is_vertical, "degree" if crs.is_geographic and not is_vertical else length)
    return _Found(found.get(False), found.get(True))


@functools.cache
def _of_unit_code(code: int | None) -> str | None:
    units = _pyproj().database.get_units_map("EPSG", "linear").values() if code else ()
    return next((unit_of_size(u.conv_factor, u.name) for u in units if u.code == str(code)), None)


def _of_words(text: str) -> _Found:
    """Where no system is given that pyproj knows, a mention of feet must still not be missed."""
    plane, *height = text.replace("VERT", "+").split("+", 1)
    units = (unit_named(part) for part in (plane, "".join(height)))
    return _Found(*(unit if unit in FEET else None for unit in units))


def _text(data: bytes) -> str:
    """Only names in a coordinate system may be outside ASCII, and PROJ takes no stray bytes."""
    return data.decode("latin-1").strip("\0 ").removeprefix("\xef\xbb\xbf")


def _geo_keys(header: Header) -> dict[int, Any]:
    """The value of each GeoTIFF key: a code, a number or a text."""
    directory, doubles, texts = (
        b"".join(header.find((_USER, number))[:1]) for number in (_KEYS, _DOUBLES, _TEXTS)
    )
    numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist()
    rows = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:]
    keys: dict[int, Any] = {}
    for key, place, count, value in rows.tolist():
        if key in (_CITATION, _PROJECTED_CITATION, _VERTICAL_CITATION):
            keys[key] = _text(texts[value : value + count])
        elif place == 0 or (key == _UNIT_SIZE and value < len(numbers)):
            keys[key] = numbers[value] if place else value
    if not keys.keys() & {_CITATION, _PROJECTED_CITATION, _VERTICAL_CITATION}:
        keys[_CITATION] = _text(texts)
    return keys


def _of_geo_keys(keys: dict[int, Any]) -> tuple[list[_Found | None], list[_Found]]:
    """What the keys state, the most definite first, and what their citations mention."""
    model = keys.get(_MODEL_TYPE)
    is_projected = model == _PROJECTED or keys.keys() & {_PROJECTED_SYSTEM, _PROJECTION, _UNIT}
    size = keys.get(_UNIT_SIZE)
    unit = _of_unit_code(keys.get(_GEODETIC_UNIT if model == _GEOCENTRIC else _UNIT))
    unit = unit or (unit_of_size(size, f"{size:g} metres") if size else None)
    is_geodetic = model == _GEOGRAPHIC or not is_projected
    # Old files give a datum's code for the height, and some of those now name projections.
    height = _of_system(keys.get(_VERTICAL_SYSTEM)) or _Found()
    stated = [
        _Found("degree" if model == _GEOGRAPHIC else unit, _of_unit_code(keys.get(_VERTICAL_UNIT))),
        _Found(vertical=height.vertical),
        _of_system(keys.get(_GEODETIC_SYSTEM if is_geodetic else _PROJECTED_SYSTEM)),
    ]
    mentioned = [_of_words(keys.get(key, "")) for key in (_PROJECTED_CITATION, _CITATION)]
    return stated, [*mentioned, _Found(vertical=_of_words(keys.get(_VERTICAL_CITATION, ""))[0])]


def _prefers_keys(header: Header) -> bool:
    """LAS 1.4 says by a bit which records count, in the point formats that may have either."""
    has_choice = header["minor_version"] >= 4 and header.point_format < FIRST_NEW_FORMAT
    return has_choice and not header["encoding"] & _WKT_BIT


def declared_units(header: Header) -> Units | None:
    """The horizontal and the vertical unit. Each comes from the first record that states it."""
    records = header.find((_LIBLAS, _WKT)) + header.find((_USER, _WKT))
    wkts = [_text(data).partition("\0")[0] for data in reversed(records)]
    stated, mentioned = _of_geo_keys(_geo_keys(header))
    unread = [_of_words(wkt) for wkt in wkts if _of_system(wkt) is None]
    read = list(map(_of_system, wkts))
    definite = stated + read if _prefers_keys(header) else read + stated
    found = list(filter(None, [*definite, *unread, *mentioned]))
    horizontal, vertical = (next(filter(None, units), None) for units in zip(*found, strict=True))
    return both_units(horizontal, vertical)


def local_system(units: Units | None) -> tuple[Record, ...]:
    """A record that says no more than that lengths are in these units, unless they are metres."""
    if units is None or set(units) == {"metre"} or not set(units) <= METRES_PER_UNIT.keys():
        return ()
    across, up = (f'UNIT["{unit}",{METRES_PER_UNIT[unit]!r}]' for unit in units)
    wkt = f'LOCAL_CS["unknown",LOCAL_DATUM["unknown",0],{across},AXIS["X",EAST],AXIS["Y",NORTH]]'
    if across != up:
        height = f'VERT_CS["unknown",VERT_DATUM["unknown",2005],{up},AXIS["Z",UP]]'
        wkt = f'COMPD_CS["unknown",{wkt},{height}]'
    return (Record(_USER, _WKT, wkt.encode() + b"\0"),)
