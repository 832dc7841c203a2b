"""The colour of each class."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlx_lattice._util.extras import require

_COLOURS = (
    "#d3c4a2", "#d1495b", "#3a9d5d", "#2b7bba", "#f2a007", "#8e5ea2", "#00b3b0", "#e377c2",
    "#7a4b2a", "#a6c939", "#1b2f6b", "#ff9d8a", "#0b5d3b", "#9cc9f0", "#ffe14d", "#5b1a4a",
    "#8de0c0", "#b35900", "#c5b0d5", "#404040",
)  # fmt: skip
_EXPECTED_COLOURS = {"ground": 0, "building": 1, "tree": 2, "high vegetation": 2}
_UNLABELLED_COLOUR = "#e3e3e3"


def class_colours(classes: Sequence[int], names: Mapping[int, str]) -> np.ndarray:
    """A colour for each class, and the one that people expect for ground, buildings and trees."""
    slots: dict[int, int] = {}
    for value in classes:
        slot = _EXPECTED_COLOURS.get(names.get(value, ""))
        if slot is not None and slot not in slots.values():
            slots[value] = slot
    free = (slot for slot in range(len(classes) + 3) if slot not in set(slots.values()))
    for value in classes:
        if value not in slots:
            slots[value] = next(free)
    colours = [_COLOURS[slots[value] % len(_COLOURS)] for value in classes]
    to_rgb = require("matplotlib.colors", extra="plot").to_rgb
    return np.array([to_rgb(colour) for colour in [*colours, _UNLABELLED_COLOUR]])
