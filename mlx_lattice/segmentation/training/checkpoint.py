"""A training run's whole state in one file, so that it is always replaced in one piece."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice.segmentation.distributed import Group, gather_bytes, rank_and_size
from mlx_lattice.segmentation.model_folder import check_version, reading

_FORMAT = "mlx-lattice training checkpoint"
_VERSION = 1


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Arrays and plain values that together let a run go on.

    Attributes:
        arrays: Named groups of named arrays, such as ``weights`` and ``optimizer``.
        state: Anything that JSON can hold, such as the step.
    """

    arrays: dict[str, dict[str, mx.array]]
    state: dict[str, Any]

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, atomically."""
        flat = {f"{g}/{name}": v for g, arrays in self.arrays.items() for name, v in arrays.items()}
        header = {"format": _FORMAT, "version": _VERSION, "state": self.state}
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            mx.save_safetensors(file, flat, {"checkpoint": json.dumps(header)})

    @classmethod
    def load(cls, path: PathLike, group: Group = None) -> "Checkpoint | None":
        """Read what :meth:`save` wrote, or return ``None`` if there is no such file.

        In a ``group`` only the first process needs the file; the others get it from there.
        """
        path = Path(path)
        has_file = rank_and_size(group)[0] == 0 and path.exists()
        data = gather_bytes(path.read_bytes() if has_file else b"", group)[0]
        if not data and not has_file:
            return None
        with reading(path):
            loaded: Any = mx.load(io.BytesIO(data), format="safetensors", return_metadata=True)
            flat, metadata = loaded
            header = json.loads(metadata.get("checkpoint", "null"))
            check_version(header, _FORMAT, _VERSION)
            arrays: dict[str, dict[str, mx.array]] = {}
            for key, array in flat.items():
                group_name, _, name = key.partition("/")
                arrays.setdefault(group_name, {})[name] = array
            mx.eval(arrays)
            return cls(arrays, header["state"])
