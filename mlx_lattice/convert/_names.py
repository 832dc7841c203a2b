"""Naming a model's arrays as PyTorch would, and the result of loading them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

COUNTER = "num_batches_tracked"


class LoadReport(NamedTuple):
    """The keys that did not pair up when a state dict was loaded.

    Attributes:
        missing_keys: In the model, but not in the checkpoint.
        unexpected_keys: In the checkpoint, but not in the model.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


class Slot(NamedTuple):
    """Where one array of a model is kept."""

    owner: Any
    key: str | int

    @property
    def value(self) -> mx.array:
        return self.owner[self.key]

    def assign(self, value: mx.array) -> None:
        self.owner[self.key] = value


def _walk(node: Any, prefix: str) -> Iterator[tuple[str, Slot]]:
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if str(key).startswith("_"):
            continue
        if isinstance(child, mx.array):
            yield f"{prefix}{key}", Slot(node, key)
        elif isinstance(node, mlx.nn.Sequential) and key == "layers":
            yield from _walk(child, prefix)
        elif isinstance(child, dict | list):
            yield from _walk(child, f"{prefix}{key}.")


def slots_of(model: mlx.nn.Module) -> dict[str, Slot]:
    """Each parameter and buffer by dotted name. ``mlx.nn.Sequential`` adds no ``layers``."""
    return dict(_walk(model, ""))


def nesting_prefix(slots: Mapping[str, Slot], keys: Iterable[str]) -> str:
    """The prefix that reading took for nesting, if the model itself keeps everything under it."""
    tops = {key.partition(".")[0] for key in slots}
    is_nested = tops in ({"model"}, {"module"}) and tops != {k.partition(".")[0] for k in keys}
    return f"{tops.pop()}." if is_nested else ""


def listed(keys: Sequence[str], limit: int = 200) -> str:
    more = f" and {len(keys) - limit} more" if len(keys) > limit else ""
    return ", ".join(keys[:limit]) + more


def assign_all(
    slots: Mapping[str, Slot], state: Mapping[str, mx.array], strict: bool
) -> LoadReport:
    """Copy ``state`` into the model, in the model's dtypes. On an error nothing is changed."""
    # Only PyTorch's norms count batches, and its older checkpoints do not.
    missing = [key for key in slots if key not in state and not key.endswith(COUNTER)]
    unexpected = [key for key in state if key not in slots and not key.endswith(COUNTER)]
    shared = {key: slots[key] for key in state if key in slots}
    packed = [key for key in shared if shared[key].value.dtype == mx.uint32 != state[key].dtype]
    if packed:
        raise ValueError(
            f"The model is quantised and the checkpoint is not, at {listed(packed, 3)}; load the "
            f"weights first, and quantise afterwards."
        )
    faults = [
        f"{key} has shape {state[key].shape} in the checkpoint and {slot.value.shape} in the model"
        for key, slot in shared.items()
        if state[key].shape != slot.value.shape
    ]
    if faults:
        raise ValueError(f"Size mismatch: {listed(faults, 8)}. Build the model as it was trained.")
    if strict and (missing or unexpected):
        kinds = {"Missing": missing, "Unexpected": unexpected}
        found = " ".join(f"{kind} keys: {listed(keys)}." for kind, keys in kinds.items() if keys)
        raise ValueError(f"{found} Rename them, or pass strict=False to load the rest.")
    for key, slot in shared.items():
        # A copy, so that writing to the model's array later leaves the caller's alone.
        slot.assign(mx.array(state[key]).astype(slot.value.dtype))
    return LoadReport(missing, unexpected)
