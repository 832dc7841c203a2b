"""A training run's whole state in one file, so that it is always replaced in one piece."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_lattice._util.files import PathLike
from mlx_lattice._util.tensor_files import write_tensors
from mlx_lattice.segmentation.distributed import Group, gather_bytes, rank_and_size
from mlx_lattice.segmentation.integrity import (
    check_finite,
    check_not_blanked,
    check_version,
    checksum,
    reading,
)

_FORMAT = "mlx-lattice training checkpoint"
_VERSION = 2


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
        """Write a safetensors file with a checksum, atomically."""
        flat = {f"{g}/{name}": v for g, arrays in self.arrays.items() for name, v in arrays.items()}
        header = {"format": _FORMAT, "version": _VERSION, "state": self.state}
        header["sha256"] = checksum(self.state, flat)
        write_tensors(path, flat, {"checkpoint": json.dumps(header)})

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
            weights = {k: v for k, v in flat.items() if k.startswith(("weights/", "best/"))}
            check_finite(weights)
            if header["version"] == 1:
                check_not_blanked(weights)
            elif header["sha256"] != checksum(header["state"], flat):
                raise ValueError("its checksum fails, so it is damaged; copy it again")
            return cls(arrays, header["state"])
