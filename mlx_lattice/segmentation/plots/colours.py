"""The colour of each class, which is the same in every picture."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlx_lattice._util.extras import require

# By the names of the ASPRS classes, and a few everyday ones.
_NAMED = {
    "never classified": "#c9c9c9",
    "unclassified": "#7f93a8",
    "ground": "#d3c4a2",
    "low vegetation": "#c2e06a",
    "medium vegetation": "#7cc356",
    "high vegetation": "#2f8f53",
    "building": "#d1495b",
    "low noise": "#e91ec4",
    "key point": "#7a4b2a",
    "water": "#2b7bba",
    "rail": "#5b1a4a",
    "road surface": "#404040",
    "overlap": "#c5b0d5",
    "wire guard": "#ffe14d",
    "wire conductor": "#f2a007",
    "transmission tower": "#b35900",
    "wire connector": "#ff9d8a",
    "bridge deck": "#8e5ea2",
    "high noise": "#00d5e0",
    "overhead structure": "#1b2f6b",
    "ignored ground": "#9c8a5c",
    "snow": "#cfe8fa",
    "temporal exclusion": "#8de0c0",
    "tree": "#2f8f53",
    "vegetation": "#2f8f53",
    "other": "#7f93a8",
}
_NUMBERED = (
    "#d3c4a2", "#d1495b", "#2f8f53", "#2b7bba", "#f2a007", "#8e5ea2", "#00b3b0", "#e377c2",
    "#7a4b2a", "#a6c939", "#1b2f6b", "#ff9d8a", "#0b5d3b", "#9cc9f0", "#ffe14d", "#5b1a4a",
    "#8de0c0", "#b35900", "#c5b0d5", "#404040",
)  # fmt: skip
_UNLABELLED = "#ececec"
ERROR_COLOURS = {
    "right": "#d9d9d9",
    "wrong": "#a100c2",
    "ground missed (type I)": "#0057d9",
    "taken for ground (type II)": "#ff8000",
}


def as_rgb(colours: Sequence[str]) -> np.ndarray:
    """A row for each colour, and a last one for points without a class."""
    to_rgb = require("matplotlib.colors", extra="plot").to_rgb
    return np.array([to_rgb(colour) for colour in [*colours, _UNLABELLED]])


def class_colours(classes: Sequence[int], names: Mapping[int, str]) -> list[str]:
    """Each class's colour: by its name if that is a usual one, and otherwise by its number."""
    chosen: dict[int, str] = {}
    for value in classes:
        colour = _NAMED.get(names.get(value, "").lower())
        if colour and colour not in chosen.values():
            chosen[value] = colour
    for value in (value for value in classes if value not in chosen):
        turns = [_NUMBERED[(value + turn) % len(_NUMBERED)] for turn in range(len(_NUMBERED))]
        chosen[value] = next((c for c in turns if c not in chosen.values()), turns[0])
    return [chosen[value] for value in classes]
