"""Length units, as files name or betray them."""

import re

import numpy as np

METRES_PER_UNIT = {
    "metre": 1.0,
    "foot": 0.3048,
    "US survey foot": 1200 / 3937,
    "kilometre": 1000.0,
    "decimetre": 0.1,
    "centimetre": 0.01,
    "millimetre": 0.001,
    "micrometre": 1e-6,
    "nanometre": 1e-9,
    "inch": 0.0254,
    "yard": 0.9144,
    "mile": 1609.344,
}
FEET = ("US survey foot", "foot")

Units = tuple[str, str]

# The first that is found decides, so "height in feet" is not in inches.
_SPELLINGS = {
    "US survey foot": r"f(oo|ee)?t[ _-]?us|u\.?s\.?[ _-]?(survey[ _-]?|s)?f(oo|ee)?t|sft|ussf|"
    r"survey[ _-]f(oo|ee)?t",
    "foot": r"i?ft|f(oo|ee)t|fu(ß|ss)|pieds?|pies",
    "degree": r"deg|degrees?|dd|°|\udcb0|lon|longitude|lat|latitude",
    "kilometre": r"km|kilomet(re|er)s?",
    "decimetre": r"dm|decimet(re|er)s?",
    "centimetre": r"cm|centimet(re|er)s?",
    "millimetre": r"mm|millimet(re|er)s?",
    "micrometre": r"[uµμ\udcb5]m|microns?|micromet(re|er)s?",
    "nanometre": r"nm|nanomet(re|er)s?",
    "metre": r"m|met(re|er)s?",
    "yard": r"yds?|yards?",
    "mile": r"mi|miles?",
    "inch": r"^in\.?$|inch(es)?",
}
# For use inside other patterns, so without groups or anchors.
ANY_UNIT = re.sub("[$^]", "", "|".join(_SPELLINGS.values())).replace("(", "(?:")
# The feet of Clarke, Sears and others are this near to today's.
_SAME_UNIT = 2e-5


def unit_named(text: str) -> str | None:
    """The unit that a word of ``text`` names, if one does."""
    for unit, spelling in _SPELLINGS.items():
        if re.search(rf"(?<![a-z])(?:{spelling})(?![a-z])", text.strip(), re.IGNORECASE):
            return unit
    return None


def unit_of_size(metres: float, name: str) -> str:
    """Our name for the unit of this length, or else ``name``."""
    error, unit = min((abs(metres / size - 1), unit) for unit, size in METRES_PER_UNIT.items())
    return unit if error < _SAME_UNIT else name


def both_units(horizontal: str | None, vertical: str | None) -> Units | None:
    """Fill in the unit that a file leaves out."""
    if horizontal is None and vertical is None:
        return None
    return horizontal or "metre", vertical or horizontal or "metre"


def _has_places(axes: list[np.ndarray], places: int) -> bool:
    """Whether the extremes of these axes have no more than that many decimal places."""
    ends = np.array([(values.min(), values.max()) for values in axes])
    return np.allclose(ends, ends.round(places), rtol=1e-13, atol=0)


def units_of_positions(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> Units | None:
    """Degrees, if these values, which include the extremes, can only be longitudes and latitudes.

    Taken as lengths, they would be a needle, or a speck far from the origin. A shape that is only
    slender needs a second sign: that distance, or more decimal places than the heights have.
    """
    axes = [values[np.isfinite(values)].astype(float) for values in (x, y, z)]
    if not all(map(len, axes)):
        return None
    near, far = sorted(np.abs(values).max() for values in axes[:2])
    *across, height = map(np.ptp, axes)
    width = max(across)
    if not (near <= 90 and 1 < far <= 360 and min(across) > 0):
        return None
    is_needle = width < 2 and height > 200 * width
    is_speck = width < min(0.01, far / 2000)
    is_finer = width < 10 and not _has_places(axes[:2], 4) and _has_places(axes[2:], 3)
    is_slender = height > 20 * width and (is_finer or width < far / 200)
    if is_needle or is_speck or is_slender:
        return "degree", "metre"
    return None
