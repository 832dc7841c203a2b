"""Block-sparse Jacobians, by walking the record backward from a residual."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.arrays import Working, dtype_of, library_of, take, widest, working
from mlx_lattice.least_squares.bsr import BSR, from_blocks
from mlx_lattice.least_squares.errors import TracingError
from mlx_lattice.least_squares.parameter import Parameter, block_width, leading_group
from mlx_lattice.least_squares.tracking.graph import Cat, Index, Leaf, Map, Node, outputs_first
from mlx_lattice.least_squares.tracking.pullback import identity_seed, pull_back
from mlx_lattice.least_squares.tracking.tracked import is_tracked

_LONG_RUN = 128


class _Blocks(NamedTuple):
    """Derivatives of the residual's rows by the rows of one node.

    Attributes:
        rows: The residual row of each block.
        cols: The node's row of each block; None for every row once, in order.
        values: Shape (node width, residual width, blocks), so that MLX works on long runs.
    """

    rows: np.ndarray
    cols: np.ndarray | None
    values: Working

    @property
    def columns(self) -> np.ndarray:
        return np.arange(len(self.rows)) if self.cols is None else self.cols


def jacobian(residual: Any, parameters: Sequence[Parameter]) -> list[BSR]:
    """The block-sparse Jacobian of a residual by each parameter.

    Block ``(i, j)`` is the derivative of row ``i`` of the residual by a step of row ``j`` of the
    parameter. For a pose ``X`` the step ``δ`` leads to ``Exp(δ) @ X``.

    Args:
        residual: A tracked value with one row per factor.
        parameters: What to differentiate by. One that the residual does not use gets no blocks.

    Returns:
        One matrix per parameter, taken at the values from which the residual was computed.

    Raises:
        ValueError: The residual is not tracked, or a function on its way mixes factors.
    """
    parameters = [parameters] if isinstance(parameters, Parameter) else list(parameters)
    for position, parameter in enumerate(parameters):
        if not isinstance(parameter, Parameter):
            kind = type(parameter).__name__
            raise ValueError(f"parameters[{position}] is a {kind}; pass the Parameter itself.")
        if not parameter.requires_grad:
            raise ValueError(f"parameters[{position}] is held fixed; create it with sjac=True.")
    root = root_of(residual)
    seed = identity_seed(root, widest(root.value.dtype))
    return differentiate(root, seed, parameters, centred=False, check_rows=True)


def root_of(residual: Any) -> Node:
    """The record of a residual, which must be tracked."""
    if not is_tracked(residual):
        raise TracingError(
            f"The residual is a plain {type(residual).__name__}, not a tracked value. Compute it "
            "from a Parameter by indexing, @psjac functions, +, -, *, Lie operations and cat."
        )
    return residual.tensor()._node


@np.errstate(all="ignore")
def differentiate(
    root: Node, seed: Working, parameters: Sequence[Parameter], *, centred: bool, check_rows: bool
) -> list[BSR]:
    """Jacobians of ``root`` after each of its rows is multiplied by a constant matrix.

    Args:
        root: The residual.
        seed: Those matrices, as (column, row, factor).
        parameters: What to differentiate by.
        centred: Use the solver's coordinates for poses.
        check_rows: Make sure that no function mixes factors, which costs two more cotangents.
    """
    order = outputs_first(root)
    wanted = _depending_on(order, parameters)
    pending: dict[Node, list[_Blocks]] = defaultdict(list)
    pending[root].append(_Blocks(np.arange(root.rows), None, seed))
    arrived: dict[int, list[_Blocks]] = defaultdict(list)
    for node in order:
        blocks = [each for each in pending.pop(node, []) if each.values.size]
        if node not in wanted or not blocks:
            continue
        if isinstance(node, Leaf):
            arrived[id(node.parameter)] += [_at_leaf(node, each, centred) for each in blocks]
            continue
        for source, upstream in _step_back(node, _sum_alike(blocks), wanted, check_rows):
            pending[source].append(upstream)
    return [_assemble(root, each, arrived[id(each)], dtype_of(seed)) for each in parameters]


def _depending_on(order: list[Node], parameters: Sequence[Parameter]) -> set[Node]:
    chosen = {id(parameter) for parameter in parameters}
    wanted: set[Node] = set()
    for node in reversed(order):
        is_chosen = isinstance(node, Leaf) and id(node.parameter) in chosen
        if is_chosen or not wanted.isdisjoint(node.inputs):
            wanted.add(node)
    return wanted


def _sum_alike(blocks: list[_Blocks]) -> list[_Blocks]:
    """Add blocks that lie in the same places, or a value used twice would double them."""
    if len(blocks) == 1:
        return blocks
    sums: dict[tuple[bytes, bytes], _Blocks] = {}
    for each in blocks:
        places = each.rows.tobytes(), each.columns.tobytes()
        known = sums.get(places)
        sums[places] = each if known is None else known._replace(values=known.values + each.values)
    return list(sums.values())


def _step_back(
    node: Node, blocks: list[_Blocks], wanted: set[Node], check_rows: bool
) -> Iterator[tuple[Node, _Blocks]]:
    if isinstance(node, Map):
        yield from _through_map(node, blocks, wanted, check_rows)
    for each in blocks:
        if isinstance(node, Index):
            yield node.inputs[0], _through_index(node, each)
        elif isinstance(node, Cat):
            yield from _through_cat(node, each)


def _through_index(node: Index, blocks: _Blocks) -> _Blocks:
    chosen = node.indices if blocks.cols is None else node.indices[blocks.cols]
    # With indices of shape (factors, k), each row holds k rows of the input side by side.
    picks = chosen.size // len(chosen)
    width, height, count = blocks.values.shape
    values = blocks.values.reshape(picks, width // picks, height, count).transpose(1, 2, 3, 0)
    flat = values.reshape(width // picks, height, count * picks)
    return _Blocks(np.repeat(blocks.rows, picks), chosen.ravel(), flat)


def _through_cat(node: Cat, blocks: _Blocks) -> Iterator[tuple[Node, _Blocks]]:
    stop = 0
    for part in node.inputs:
        start, stop = stop, stop + part.rows
        if blocks.cols is None:
            yield part, _Blocks(blocks.rows[start:stop], None, blocks.values[:, :, start:stop])
            continue
        inside = np.flatnonzero((blocks.cols >= start) & (blocks.cols < stop))
        values = _select(blocks.values, inside)
        yield part, _Blocks(blocks.rows[inside], blocks.cols[inside] - start, values)


def _select(values: Working, chosen: np.ndarray) -> Working:
    """Ascending positions of the last axis. A few long runs copy much faster than they gather."""
    gaps = np.flatnonzero(np.diff(chosen) > 1) + 1
    if len(chosen) < _LONG_RUN * (len(gaps) + 1):
        return take(values, chosen, axis=2)
    runs = [values[:, :, int(run[0]) : int(run[-1]) + 1] for run in np.split(chosen, gaps)]
    return library_of(values).concatenate(runs, axis=2)


def _through_map(
    node: Map, blocks: list[_Blocks], wanted: set[Node], check_rows: bool
) -> Iterator[tuple[Node, _Blocks]]:
    positions = [position for position, source in enumerate(node.inputs) if source in wanted]
    sources = [node.inputs[position] for position in positions]
    check_rows = check_rows and not node.known_rowwise
    if len(blocks) == 1 and blocks[0].cols is None:
        pulled = pull_back(node, positions, blocks[0].values, check_rows)
        for source, values in zip(sources, pulled, strict=True):
            yield source, blocks[0]._replace(values=values)
        return
    # The map's rows are used several times: differentiate each once, and chain by products.
    own = pull_back(node, positions, identity_seed(node, dtype_of(blocks[0].values)), check_rows)
    for source, local in zip(sources, own, strict=True):
        for each in blocks:
            picked = local if each.cols is None else take(local, each.cols, axis=2)
            yield source, each._replace(values=(picked[:, :, None] * each.values).sum(axis=1))


def _at_leaf(leaf: Leaf, blocks: _Blocks, centred: bool) -> _Blocks:
    """The blocks by a step of the parameter, as (blocks, residual width, step width)."""
    values, group = blocks.values, leading_group(leaf.parameter)
    _, height, count = values.shape
    if group is not None:
        # A row may hold several poses, so both lists have entries of shape (poses, height, blocks).
        width = leaf.value.shape[-1]
        table = working(leaf.value, dtype_of(values)).reshape(leaf.rows, -1, 1, width)
        states = list(take(table.transpose(3, 1, 2, 0), blocks.columns, axis=3))
        gradient = list(values.reshape(-1, width, height, count).transpose(1, 0, 2, 3))
        pulled = [
            *group._pull(states, gradient[: group._width], centred),
            *gradient[group._width :],
        ]
        values = library_of(values).stack(pulled, axis=1).reshape(-1, height, count)
    return _Blocks(blocks.rows, blocks.columns, values.transpose(2, 1, 0))


def _assemble(root: Node, parameter: Parameter, blocks: list[_Blocks], dtype: mx.Dtype) -> BSR:
    if not blocks:
        none = np.zeros(0, np.int64)
        empty = np.zeros((0, root.width, block_width(parameter)))
        blocks = [_Blocks(none, none, working(empty, dtype))]
    return from_blocks(
        np.concatenate([each.rows for each in blocks]),
        np.concatenate([each.columns for each in blocks]),
        library_of(blocks[0].values).concatenate([each.values for each in blocks]),
        (root.rows, len(parameter)),
    )
