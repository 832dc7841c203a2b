"""Sharing work and small results among the processes that ``mlx.launch`` starts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

Group = mx.distributed.Group | None
T = TypeVar("T")

_SLICE = 1 << 22


def rank_and_size(group: Group) -> tuple[int, int]:
    """This process's place in ``group``; ``None`` is a process on its own."""
    return (0, 1) if group is None else (group.rank(), group.size())


def shard(items: Sequence[T], group: Group) -> Sequence[T]:
    """Take this process's share of some work. Every item goes to exactly one process.

    Args:
        items: The same sequence on every process.
        group: The processes, or ``None`` for one on its own.
    """
    rank, size = rank_and_size(group)
    return items[rank::size]


def sum_over(values: np.ndarray, group: Group) -> np.ndarray:
    """The sum over processes of a vector of at most 32-bit numbers."""
    if rank_and_size(group)[1] == 1:
        return values
    total = np.empty_like(values)
    for start in range(0, len(values), _SLICE):
        part = mx.array(values[start : start + _SLICE])
        total[start : start + _SLICE] = mx.distributed.all_sum(part, group=group, stream=mx.cpu)
    return total


def gather_bytes(data: bytes, group: Group) -> list[bytes]:
    """Every process's ``data``, in the order of their ranks."""
    rank, size = rank_and_size(group)
    lengths = np.zeros(size, np.int32)
    lengths[rank] = len(data)
    starts = np.append(0, np.cumsum(sum_over(lengths, group), dtype=np.int64))
    joined = np.zeros(starts[-1], np.uint8)
    joined[starts[rank] : starts[rank + 1]] = np.frombuffer(data, np.uint8)
    return [part.tobytes() for part in np.split(sum_over(joined, group), starts[1:-1])]


def gather(value: Any, group: Group) -> list[Any]:
    """Every process's JSON-able ``value``, in the order of their ranks."""
    return [json.loads(data) for data in gather_bytes(json.dumps(value).encode(), group)]


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """Wait for every process to leave the block, and raise in all if a check failed in one."""
    try:
        yield
    except (ValueError, OSError) as error:
        gather(str(error), group)
        raise
    for problem in filter(None, gather("", group)):
        raise ValueError(problem)
