"""Telling that stored weights are whole, and belong with the settings that came with them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np


def checksum(settings: Any, arrays: Mapping[str, mx.array]) -> str:
    """The SHA-256 of some JSON and some arrays, whatever the layout of the files that hold them."""
    layout = {name: [array.itemsize, array.shape] for name, array in arrays.items()}
    # Tools that reformat JSON turn 1.0 into 1.
    plain = json.loads(json.dumps([settings, layout]), parse_int=float)
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(np.asarray(arrays[name].reshape(-1).view(mx.uint8)).tobytes())
    return digest.hexdigest()


def check_finite(weights: Mapping[str, mx.array]) -> None:
    """Refuse weights of which any is NaN or infinite."""
    for name, array in weights.items():
        if not np.isfinite(np.asarray(array.astype(mx.float32))).all():
            raise ValueError(
                f"the weights '{name}' are not all finite; train again, or use an intact copy"
            )


def check_not_blanked(weights: Mapping[str, mx.array]) -> None:
    """Without a checksum, catch a copy that wrote zeros: no trained norm is 0 throughout."""
    for name in weights:
        layer, _, kind = name.rpartition(".")
        if kind == "running_var" and not (weights[name].any() or weights[f"{layer}.weight"].any()):
            raise ValueError(f"the weights '{layer}' are all zero; copy the file again")


def check_version(stored: Any, name: str, version: int) -> None:
    """Refuse another kind of file, or one from a later release."""
    if not isinstance(stored, dict) or stored.get("format") != name:
        raise ValueError(f"it is not an {name}")
    if stored.get("version") not in range(1, version + 1):
        raise ValueError(
            f"it has format version {stored.get('version')}, and this release reads up to "
            f"version {version}; upgrade mlx-lattice"
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a damaged file as a ValueError that names it."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"Cannot read {path}: it has no entry {error}.") from error
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error
