"""A few statistics of a scene, by which to tell that it is unlike a model's training data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.data.terrain import CHANNELS

_FEW_POINTS = 500
_ABOVE_CELLS = 2


class _Statistic(NamedTuple):
    """A value is unusual beyond the training range, widened by ``factor`` and then ``margin``."""

    phrase: str
    style: str
    factor: float
    margin: float


_STATISTICS = {
    "density": _Statistic("{} points a square {unit}", ".3g", 3, 0),
    "slope": _Statistic("a median slope of {}", ".0%", 1.5, 0.1),
    "tallest": _Statistic("heights of up to {} ({unit})", ".3g", 2.5, 0),
    "layered": _Statistic("{} of the points in crowns or on walls", ".0%", 1, 0.25),
    "echoes": _Statistic("{} of the points from pulses with several returns", ".0%", 1, 0.3),
}


def statistics_of(scene: Scene) -> dict[str, float]:
    """Those that the scene's features allow; none for a handful of points."""
    if scene.points < _FEW_POINTS:
        return {}
    found: dict[str, Any] = {"density": scene.points / scene.area}
    sample = scene.sample()
    if cell := max(feature.cell or 0 for feature in scene.features):
        heights = dict(zip(CHANNELS, sample["height"].T, strict=True))
        found["slope"] = np.median(heights["slope"])
        found["tallest"] = max(np.quantile(heights["ground"], 0.99), _ABOVE_CELLS) * cell
        found["layered"] = np.mean(heights["lowest point"] > _ABOVE_CELLS)
    if "number_of_returns" in sample and "number_of_returns" not in scene.absent:
        found["echoes"] = np.mean(sample["number_of_returns"] > 1)
    return {name: float(f"{value:.4g}") for name, value in found.items()}


def ranges_of(scenes: Sequence[Scene]) -> dict[str, list[float]]:
    """The least and the greatest of each statistic."""
    each = [statistics_of(scene) for scene in scenes]
    values = {name: [found[name] for found in each if name in found] for name in _STATISTICS}
    return {name: [min(found), max(found)] for name, found in values.items() if found}


def _span(name: str, *ends: float) -> str:
    return " to ".join(dict.fromkeys(format(end, _STATISTICS[name].style) for end in ends))


def in_words(ranges: Mapping[str, Sequence[float]], unit: str) -> list[str]:
    """A phrase for each range."""
    known = (name for name in ranges if name in _STATISTICS)
    return [_STATISTICS[n].phrase.format(_span(n, *ranges[n]), unit=unit) for n in known]


def differences(scene: Scene, ranges: Mapping[str, Sequence[float]], unit: str) -> list[str]:
    """A sentence with the scene's statistics that are far outside their ranges, if any are."""
    if not ranges:
        return []
    found = []
    for name, value in statistics_of(scene).items():
        _, _, factor, margin = _STATISTICS[name]
        low, high = ranges.get(name, (value, value))
        if not low / factor - margin <= value <= high * factor + margin:
            found.append(f"{in_words({name: [value]}, unit)[0]}, against {_span(name, low, high)}")
    if not found:
        return []
    return [
        f"{scene.name} is unlike the training data: it has {'; '.join(found)}. Check its classes, "
        "or train on some files like it too."
    ]
