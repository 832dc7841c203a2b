"""Naming a model's arrays as PyTorch would, and the result of loading them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

COUNTER = "num_batches_tracked"

_DENSE = (mlx.nn.Conv1d, mlx.nn.Conv2d, mlx.nn.Conv3d)
_DENSE_TRANSPOSED = (mlx.nn.ConvTranspose1d, mlx.nn.ConvTranspose2d, mlx.nn.ConvTranspose3d)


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

    @property
    def is_dense_kernel(self) -> bool:
        return self.key == "weight" and isinstance(self.owner, _DENSE + _DENSE_TRANSPOSED)

    @property
    def _input_axis(self) -> int | None:
        """Where PyTorch has the input channels of a dense convolution, which MLX has last."""
        return int(isinstance(self.owner, _DENSE)) if self.is_dense_kernel else None

    @property
    def saved(self) -> mx.array:
        """The value with PyTorch's axes."""
        axis = self._input_axis
        return self.value if axis is None else mx.moveaxis(self.value, -1, axis)

    def load(self, saved: mx.array) -> None:
        """Take a copy of a value with PyTorch's axes, in the dtype that the model has."""
        axis = self._input_axis
        value = saved if axis is None else mx.contiguous(mx.moveaxis(saved, axis, -1))
        self.assign(mx.array(value).astype(self.value.dtype))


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
        f"{key} has shape {state[key].shape} in the checkpoint and {slot.saved.shape} in the model"
        for key, slot in shared.items()
        if state[key].shape != slot.saved.shape
    ]
    if faults:
        raise ValueError(f"Size mismatch: {listed(faults, 8)}. Build the model as it was trained.")
    if strict and (missing or unexpected):
        kinds = {"Missing": missing, "Unexpected": unexpected}
        found = " ".join(f"{kind} keys: {listed(keys)}." for kind, keys in kinds.items() if keys)
        raise ValueError(f"{found} Rename them, or pass strict=False to load the rest.")
    for key, slot in shared.items():
        slot.load(state[key])
    return LoadReport(missing, unexpected)
