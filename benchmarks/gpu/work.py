"""The work of one launch, from its schedule. A test holds it to the emulator's counters."""

import dataclasses
import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from benchmarks.gpu.instructions import listing_of
from benchmarks.gpu.recording import Launch
from mlx_lattice.backend.metal.schedule import LINKS_PER_STEP, SLAB, SLOT_BITS
from mlx_lattice.backend.metal.shader import SIMD_WIDTH, ceil_div

CACHED_BYTES = 8 << 20
"""The working set that stays cached on an M2 Pro, taken for every chip."""

CONVOLUTIONS = ("packed_gemm", "slab_gemm", "few_channel_gemm")
PRODUCTS = (*CONVOLUTIONS, "weight_gradient")


@dataclass
class Work:
    """What launches ask of a GPU.

    Attributes:
        useful: Multiply-adds that the links need.
        issued: Those that the matrix instructions do.
        multiplies: Those instructions, counted once per SIMD group.
        in_steps: The other instructions of the inner steps, likewise.
        around_steps: Those that set up each tap.
        requested: The bytes that threads load and store.
        shared: Those that they move to and from threadgroup memory.
        fetched: The first, with rows that the SIMD groups of a threadgroup share counted once.
        from_memory: The bytes that no cache saves. Rows are taken to lie in random order.
    """

    useful: float = 0
    issued: float = 0
    multiplies: float = 0
    in_steps: float = 0
    around_steps: float = 0
    requested: float = 0
    shared: float = 0
    fetched: float = 0
    from_memory: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*np.add(dataclasses.astuple(self), dataclasses.astuple(other)).tolist())

    @property
    def issued_over_useful(self) -> float:
        return self.issued / self.useful


def uses_tensor_ops(launch: Launch) -> bool:
    return "tensor_ops" in launch.source


def _gathered(launch: Launch, n_links: float, *names: str) -> float:
    """What it adds to the bytes from memory that links read these arrays' rows more than once."""
    arrays = [launch.given[name] for name in names if launch.given[name].ndim == 2]
    size = sum(array.nbytes for array in arrays)
    again = sum(max(n_links - len(array), 0) * array[0].nbytes for array in arrays)
    return again * max(0, 1 - CACHED_BYTES / size)


def _multiply_adds_each(launch: Launch) -> int:
    return 16 * 32 * 16 if uses_tensor_ops(launch) else 8**3


def _convolution(launch: Launch, once: int) -> Work:
    given = launch.given
    columns, item_size, volume = given["COLUMNS"], given["T"].size, given["volume"]
    n_tiles, (out,) = ceil_div(given["out_channels"], columns), launch.outputs
    is_few = launch.name == "few_channel_gemm"
    if launch.name == "packed_gemm":
        links = np.asarray(given["jobs"]) % (1 << SLOT_BITS)
        n_links, granule = int(links.sum()), 16 if uses_tensor_ops(launch) else 8
        rows = ceil_div(links[links > 0], granule) * granule
        listed = len(rows) * (given["ROWS"] * 16 + 4 * SIMD_WIDTH)
    elif not is_few and not given["linked"]:
        n_links, rows, listed = len(out), np.full(launch.grid[1], given["ROWS"]), 0
    else:
        table = (
            np.asarray(given["table"]).reshape(-1, volume)[given["first_row"] :][: len(out)] >= 0
        )
        n_links = int(table.sum())
        if is_few:
            table = np.pad(table, ((0, -len(out) % SLAB), (0, -volume % 4)))
            present = table.reshape(launch.grid[1], SLAB, -1, 4).any(axis=(1, 3))
            rows, listed = np.full(present.sum(), SLAB), 4 * table.size
        else:
            masks = np.unpackbits(np.asarray(given["masks"]).view(np.uint8), axis=1)
            per_tile = given["ROWS"] // SLAB
            slabs = masks[: launch.grid[1] * per_tile].reshape(launch.grid[1], per_tile, -1).sum(1)
            rows = SLAB * slabs[slabs > 0].astype(int)
            listed = len(rows) * given["ROWS"] * 16

    # Each entry of `rows` is one visit to a tap, or to four of them, by each tile of columns.
    widths = [given["in_channels"]] if is_few else [given[f"width{i}"] for i in range(4)]
    lines, depth = (16, 16) if is_few else (given["pitch"], given["DEPTH"])
    each, listing = _multiply_adds_each(launch), listing_of(launch.source)
    issued = n_tiles * columns * lines * int(rows.sum())
    sizes, visits = np.unique(rows, return_counts=True)
    others = []
    for size in sizes.tolist():
        held = size if launch.name != "slab_gemm" else given["ROWS"]
        step = 16 if held * columns > 32 * 32 else depth
        others.append(listing.steps[held * columns * step // each] * lines / step)
    loaded = len(rows) * given["ROWS"] if launch.name == "slab_gemm" else int(rows.sum())
    feats = (n_links if is_few else loaded) * sum(widths) * item_size
    sums = int(rows.sum()) + n_links + 2 * len(out) if launch.name == "packed_gemm" else 0
    distinct = n_links * sum(widths) * item_size
    weights = n_tiles * len(rows) * lines * columns * item_size
    written = out.nbytes * (1 + given["steps"] % 2)
    sharing = min(launch.threadgroup[0] // SIMD_WIDTH, n_tiles)
    parts = ["feats"] if is_few else [f"part{i}" for i in range(4)]
    return Work(
        useful=n_links * sum(widths) * given["out_channels"],
        issued=issued,
        multiplies=issued / each,
        in_steps=n_tiles * float(visits @ others),
        around_steps=n_tiles * len(rows) * listing.around_steps,
        requested=n_tiles * (feats + listed) + weights + written,
        shared=n_tiles * sums * columns * 4,
        fetched=ceil_div(n_tiles, sharing) * (distinct + listed / 4) + weights + written,
        from_memory=once + _gathered(launch, n_links, *parts),
    )


def _weight_gradient(launch: Launch, once: int) -> Work:
    given = launch.given
    columns, c_in, c_out = given["COLUMNS"], given["in_channels"], given["out_channels"]
    taps = np.arange(given["volume"])
    lists = np.where(taps < given["n_listed"], taps, taps[::-1])
    ends = (
        np.asarray(given["counts"]).ravel()[lists] if given["linked"] else np.array([given["end"]])
    )
    links = np.maximum(np.minimum(ends, given["end"]) - given["first"], 0)
    n_links, n_steps = int(links.sum()), int(ceil_div(links, LINKS_PER_STEP).sum())
    in_tiles, out_tiles = ceil_div(c_in, columns), ceil_div(c_out, 32)
    per_step, each = LINKS_PER_STEP * 32 * columns, _multiply_adds_each(launch)
    steps = in_tiles * out_tiles * n_steps
    rows = steps * LINKS_PER_STEP * (32 + columns) * given["T"].size + launch.outputs[0].nbytes
    # A lane reads its rows for one step more than it takes, and a few counts.
    words = 6 * steps + 9 * simd_groups(launch)
    return Work(
        useful=n_links * c_in * c_out,
        issued=steps * per_step,
        multiplies=steps * per_step / each,
        in_steps=steps * listing_of(launch.source).steps[per_step // each],
        requested=rows + words * SIMD_WIDTH * 4,
        fetched=rows + steps * LINKS_PER_STEP * 8,
        # The items sweep over one side's rows together.
        from_memory=once + _gathered(launch, n_links, "feats"),
    )


def work_of(launch: Launch) -> Work:
    """A shader that is no product is taken to pass once over each of its arrays."""
    inputs = [value for value in launch.given.values() if isinstance(value, mx.array)]
    once = sum(array.nbytes for array in (*inputs, *launch.outputs * (1 + launch.fills)))
    if launch.name in CONVOLUTIONS:
        return _convolution(launch, once)
    if launch.name == "weight_gradient":
        return _weight_gradient(launch, once)
    return Work(requested=once, fetched=once, from_memory=once)


def threadgroup_bytes(launch: Launch) -> int:
    """The threadgroup memory of a threadgroup."""
    given = launch.given
    if launch.name == "packed_gemm":
        return given["SIMDS"] * given["ROWS"] * given["COLUMNS"] * 4
    return 32 * given["COLUMNS"] * 4 if launch.name == "weight_gradient" else 0


def simd_groups(launch: Launch) -> int:
    return ceil_div(math.prod(launch.grid), SIMD_WIDTH)
