"""The three orders in which releases of spconv have stored a kernel's axes, and telling them apart.

The names are spconv's own: K is the output channels, RS the kernel's sizes and C the input
channels. spconv 1 wrote RSCK, 2.2 and later write KRSC, and 2.0 and 2.1 wrote KRSC or RSKC, by each
layer's algorithm.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, NoReturn, get_args

import mlx.core as mx

from mlx_lattice.engine.checks import require_choice

WeightLayout = Literal["KRSC", "RSCK", "RSKC"]
LAYOUTS: tuple[WeightLayout, ...] = get_args(WeightLayout)
Shape = tuple[int, ...]


class Reading(NamedTuple):
    """What a shape means in one layout."""

    writes: int
    size: Shape
    reads: int

    @property
    def shape(self) -> Shape:
        return (self.writes, *self.size, self.reads)

    @property
    def is_usual(self) -> bool:
        return all(0 < k <= 7 or (k % 2 and k <= 17) for k in self.size)

    @property
    def regularity(self) -> int:
        """Most kernels are cubes, and most others have odd sizes."""
        return 2 if len(set(self.size)) == 1 else int(all(k % 2 for k in self.size))


def reading(shape: Shape, layout: WeightLayout) -> Reading:
    if layout == "KRSC":
        return Reading(shape[0], shape[1:-1], shape[-1])
    *size, reads, writes = shape if layout == "RSCK" else (*shape[:-2], shape[-1], shape[-2])
    return Reading(writes, tuple(size), reads)


def as_krsc(weight: mx.array, layout: WeightLayout, *, is_matrix: bool) -> mx.array:
    """``weight`` as spconv 2.2 holds it.

    A layer of size 1 and stride 1 ``is_matrix``. Every release multiplies by its buffer as it lies.
    """
    if layout == "KRSC" or is_matrix:
        return weight.reshape(reading(weight.shape, layout).shape)
    return mx.contiguous(mx.moveaxis(weight, -1 if layout == "RSCK" else -2, 0))


def _refuse(key: str, shape: Shape, layouts: set[WeightLayout]) -> NoReturn:
    meanings = " or as ".join(
        f"{each} ({r.reads} to {r.writes} channels, size {r.size})"
        for each in LAYOUTS
        if each in layouts and (r := reading(shape, each))
    )
    raise ValueError(
        f"{key} has shape {shape}, which reads as {meanings}, and the other kernels do not settle "
        f"it. Say which with weight_layout= or --weight-layout: KRSC for spconv 2.2 and later, "
        f"RSCK for spconv 1, or RSKC for spconv 2.0 and 2.1."
    )


def _fitting(
    state: Mapping[str, mx.array], key: str, wanted: Shape | None, size: Shape | None
) -> set[WeightLayout]:
    """The layouts that the model's layer allows, or else the stated size and the bias."""
    shape, bias = state[key].shape, state.get(key.removesuffix("weight") + "bias")
    # The older layouts had no kernels of one axis, which dense layers would be taken for.
    readings = {each: reading(shape, each) for each in (LAYOUTS if len(shape) > 3 else LAYOUTS[:1])}
    if wanted is not None:
        return {each for each, r in readings.items() if r.shape == wanted}
    return {
        each
        for each, r in readings.items()
        if (r.size == size if size else r.is_usual) and (bias is None or bias.shape == (r.writes,))
    }


def _by_following_norms(state: Mapping[str, mx.array], keys: list[str]) -> set[WeightLayout]:
    """RSCK or RSKC, by the width of what follows each kernel. With no sign, the far commoner."""
    following = dict(zip(state, list(state.values())[1:], strict=False))
    older: tuple[WeightLayout, ...] = LAYOUTS[1:]
    signs: set[WeightLayout] = set()
    for key in following.keys() & keys:
        shape, after = state[key].shape, following[key].shape
        # A layer of size 1 is often a shortcut, which no norm of its own follows.
        if shape[-1] != shape[-2] and max(shape[:-2]) > 1:
            signs |= {each for each in older if after == (reading(shape, each).writes,)}
    return signs or {"RSCK"}


def _likeliest(
    state: Mapping[str, mx.array], keys: list[str], layouts: set[WeightLayout]
) -> set[WeightLayout]:
    """Of the ``layouts`` that ``keys`` all fit, those that a network may well have."""
    scores = {
        each: sum(reading(state[key].shape, each).regularity for key in keys) for each in layouts
    }
    best = {each for each in layouts if scores[each] == max(scores.values())}
    return _by_following_norms(state, keys) if best == {"RSCK", "RSKC"} else best


def layouts_of(
    state: Mapping[str, mx.array],
    wanted: Mapping[str, Shape | None],
    stated: WeightLayout | None,
    sizes: Mapping[str, Shape],
) -> dict[str, WeightLayout]:
    """The layout of each kernel. One that fits none counts as KRSC, which leaves it as it is.

    Args:
        state: The checkpoint.
        wanted: For each kernel's key, the KRSC shape of the model's layer, or None without one.
        stated: The layout that the caller has named, for the kernels that fit it.
        sizes: The kernel sizes that the caller has named.
    """
    fits = {key: _fitting(state, key, shape, sizes.get(key)) for key, shape in wanted.items()}
    if stated is not None:
        require_choice(stated, LAYOUTS, "weight_layout")
        return {key: stated if stated in fits[key] else "KRSC" for key in fits}
    # A model's own layers are the best witnesses. Without one, a dense 2-D head must not be one.
    rank = max((state[key].ndim for key in fits if fits[key]), default=0)
    has_model = any(shape and fits[key] for key, shape in wanted.items())
    keys = [
        key
        for key in fits
        if fits[key]
        and state[key].size > 1
        and (wanted[key] if has_model else state[key].ndim == rank)
    ]
    common = set(LAYOUTS).intersection(*(fits[key] for key in keys))
    if not has_model:
        common = _likeliest(state, keys, common)
    if common == {"KRSC", "RSKC"}:
        # Such as any layer of size 3 with 3 outputs. A whole network of those is not from 2.1.
        common = {"KRSC"}
    if len(common) == 1:
        (layout,) = common
        return {key: layout if layout in fits[key] else "KRSC" for key in fits}
    # Only spconv 2.0 and 2.1 mix layouts, and never with RSCK.
    left = {key: common or _likeliest(state, [key], fits[key] - {"RSCK"}) for key in keys}
    for key in keys:
        if len(left[key]) != 1:
            _refuse(key, state[key].shape, left[key] or fits[key])
    return {key: left[key].pop() if key in left else "KRSC" for key in fits}
