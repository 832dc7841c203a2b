"""Telling the type and the length of a .bin sweep's rows from its values."""

from pathlib import Path

import numpy as np

from mlx_lattice.io.headings import ASK_FOR_COLUMNS
from mlx_lattice.io.table import holds

_WIDTHS = range(3, 17)
_USUAL_WIDTHS = range(3, 8)
_SAMPLED_RUNS, _RUN = 4, 3000
# In standard deviations of a file whose columns are all alike.
_CLEAR = 6
_FEWEST_ROWS = 12
_CHANCE = 0.02


def _sample(path: Path, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Runs of values from all over the file, and the place of each."""
    count = path.stat().st_size // np.dtype(kind).itemsize
    starts = np.linspace(0, max(count - _RUN, 0), _SAMPLED_RUNS).astype(int)
    places = np.unique(starts[:, None] + np.arange(min(_RUN, count)))
    return np.array(np.memmap(path, kind, "r", shape=count)[places]), places


def _are_within(values: np.ndarray, least: float, most: float) -> bool:
    """Whether nearly all values but the zeros have such a size."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return bool(np.count_nonzero((sizes < least) | (sizes > most)) <= len(sizes) / 25)


def value_type(path: Path) -> str | None:
    """float32 or float64, whichever the bytes are.

    Bytes of another type, taken as floats, are mostly absurdly large or small.
    """
    size, (singles, places) = path.stat().st_size, _sample(path, "<f4")
    doubles = _sample(path, "<f8")[0] if size % 8 == 0 and size >= 24 else None
    if not _are_within(singles, 1e-18, 1e18):
        return "<f8" if doubles is not None and _are_within(doubles, 1e-18, 1e18) else None
    # A round double passes for two floats, of which the first is 0 or 2.
    halves = np.abs(singles[places % 2 == 0])
    is_float = ((halves > 1e-4) & (halves < 1e7) & (halves != 2)).any() or (halves == 2).all()
    is_round = doubles is not None and doubles.any() and _are_within(doubles, 0.01, 1e8)
    return "<f8" if is_round and not is_float else "<f4"


def _period(values: np.ndarray, places: np.ndarray) -> int | None:
    """The width at which the columns differ most clearly from one another, if they do at any.

    At a wrong width each column mixes those of the file, so all look alike. This is a G-test of
    whether a value's column tells its size, and whether it is a whole number.
    """
    finite = np.isfinite(values)
    values, places = values[finite], places[finite]
    if len(values) < _WIDTHS[0] * _FEWEST_ROWS:
        return None
    edges = np.quantile(values, np.linspace(0, 1, 9 if len(values) > 400 else 5)[1:-1])
    kinds = 2 * np.searchsorted(edges, values) + (values == np.rint(values))
    kinds = np.unique(kinds, return_inverse=True)[1]
    size, evidence, clarity = kinds.max() + 1, {}, {}
    for width in (width for width in _WIDTHS if len(values) >= width * _FEWEST_ROWS):
        counts = np.bincount(places % width * size + kinds, minlength=width * size)
        counts = counts.reshape(width, size)
        alike = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(values)
        seen = counts > 0
        evidence[width] = 2 * np.sum(counts[seen] * np.log(counts[seen] / alike[seen]))
        freedom = max((width - 1) * (size - 1), 1)
        clarity[width] = (evidence[width] - freedom) / np.sqrt(2 * freedom)
    best = max(clarity, key=clarity.__getitem__)
    if clarity[best] < _CLEAR:
        return None
    # A scanner's beams take turns, so a multiple of the width may tell a little more.
    width = next(w for w in _WIDTHS if best % w == 0 and evidence[w] >= 0.7 * evidence[best])
    return None if _is_contradicted(width, values, places) else width


def _is_contradicted(width: int, values: np.ndarray, places: np.ndarray) -> bool:
    """Whether values resemble one another at some other distance than ``width``.

    In a grid an axis repeats after a few rows, and that period is not the length of a row.
    """
    ranks = np.searchsorted(np.sort(values), values) / len(values)
    changes = {}
    for step in (step for step in _WIDTHS if step < len(values) / 2):
        is_pair = places[step:] - places[:-step] == step
        changes[step] = np.abs(ranks[step:] - ranks[:-step])[is_pair].mean()
    noise, least = 1 / np.sqrt(len(values)), min(changes.values())
    parts = [changes[step] for step in changes if step < width and width % step == 0]
    usual = np.median(list(changes.values()))
    is_multiple = bool(parts) and usual - min(parts) > max((usual - least) / 3, noise)
    is_unrelated = any(changes[step] + noise < changes[width] for step in changes if step % width)
    return bool(is_multiple or is_unrelated)


def _has_rings(values: np.ndarray, places: np.ndarray) -> bool:
    return holds(np.uint8, values[places % 5 == 4])


def _is_intensity(fourth: np.ndarray, rest: np.ndarray) -> bool:
    """Whether these values are of one kind, which chance would seldom draw from the rest."""

    def kinds(values: np.ndarray) -> list[np.ndarray]:
        is_whole, is_fraction = values == np.rint(values), (values >= 0) & (values <= 1)
        return [is_fraction, is_fraction & ~is_whole, is_whole & (values >= 0), values == fourth[0]]

    pairs = zip(kinds(fourth), kinds(rest), strict=True) if len(fourth) else ()
    return any(own.all() and others.mean() ** len(own) < _CHANCE for own, others in pairs)


def _conventional_width(path: Path, values: np.ndarray, places: np.ndarray) -> int | None:
    """For values too few or too alike to tell: KITTI's or nuScenes's, given another sign of it."""
    count = path.stat().st_size // values.itemsize
    possible = [width for width in _USUAL_WIDTHS if count % width == 0]
    if path.name.lower().endswith(".pcd.bin"):
        return 5
    if 5 in possible and _has_rings(values, places) and not holds(np.int32, values):
        return 5
    labels = path.with_suffix(".label")
    is_kitti = (
        possible == [4]
        or path.absolute().parent.name.startswith("velodyne")
        or (labels.is_file() and labels.stat().st_size == count)
        or _is_intensity(values[places % 4 == 3], values[places % 4 < 3])
        or not values.any()
    )
    return 4 if is_kitti else None


def _starts_with_numbers(width: int, values: np.ndarray, places: np.ndarray) -> bool:
    """Whether whole numbers, such as a batch index, stand before three columns of positions."""
    first, *others = (values[places % width == column] for column in range(min(width, 4)))
    is_whole = len(first) >= _FEWEST_ROWS and holds(np.uint32, first)
    return is_whole and len(others) == 3 and not any(holds(np.int64, v) for v in others)


def row_width(path: Path, kind: str) -> int:
    """The number of values in a row that starts with its position. Doubt is refused."""
    values, places = _sample(path, kind)
    width = _period(values, places) or _conventional_width(path, values, places)
    if width is None:
        raise ValueError(f"its values do not show how long a row is; {ASK_FOR_COLUMNS}")
    if _starts_with_numbers(width, values, places):
        raise ValueError(f"its first column seems to hold numbers or classes; {ASK_FOR_COLUMNS}")
    return width


def other_width(path: Path, kind: str, named: int) -> int | None:
    """The length of a row, if the values clearly show one that ``named`` columns cannot explain."""
    values, places = _sample(path, kind)
    width = _period(values, places)
    if width is None or path.stat().st_size % (width * values.itemsize):
        return None
    # A row may hold two positions, and beams that take turns repeat only after several rows.
    is_explained = named % width == 0 or (width % named == 0 and width not in _USUAL_WIDTHS)
    return None if is_explained else width


def has_rings(path: Path, kind: str) -> bool:
    """Whether every fifth value could be the number of a scanner's beam."""
    return _has_rings(*_sample(path, kind))


def are_float32(path: Path, width: int, columns: list[int]) -> bool:
    """Whether these columns are float32, whatever the others are."""
    values, places = _sample(path, "<f4")
    return _are_within(values[np.isin(places % width, columns)], 1e-18, 1e18)
