"""Reading and writing artifact directories. Nothing here parses the graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice._util.folders import CONFIG, GRAPH, WEIGHTS, check_artifact_folder, locked
from mlx_lattice._util.tensor_files import read_tensors, write_tensors
from mlx_lattice.artifact.format import limits
from mlx_lattice.artifact.format.dialect import HOW_TO_CONVERT

__all__ = ["LatticeArtifact", "load_lattice_artifact", "save_lattice_artifact"]


@dataclass(frozen=True)
class LatticeArtifact:
    """An artifact in memory.

    Attributes:
        graph: The MLIR text of ``graph.mlir``.
        weights: The arrays of ``weights.safetensors``, by storage key.
    """

    graph: str
    weights: dict[str, mx.array]


def save_lattice_artifact(
    path: PathLike, graph: str, weights: Mapping[str, mx.array] | None = None
) -> None:
    """Write ``graph.mlir`` and ``weights.safetensors``. Neither is replaced until both are written.

    Args:
        path: The directory, which is created if it does not exist. A model folder is refused.
        graph: MLIR text. It is not validated.
        weights: Arrays by storage key. Without them, the weights file holds no tensors.
    """
    if not isinstance(graph, str):
        raise ValueError(f"graph must be MLIR text; got {type(graph).__name__}.")
    folder = Path(path)
    check_artifact_folder(folder)
    with locked(folder), atomic_path(folder / GRAPH) as graph_file:
        graph_file.write_bytes(graph.encode())
        write_tensors(folder / WEIGHTS, weights or {})


def load_lattice_artifact(path: PathLike) -> LatticeArtifact:
    """Read an artifact directory, without validating the graph.

    Args:
        path: A directory that holds ``graph.mlir`` and ``weights.safetensors``.

    Raises:
        ValueError: A file is missing, truncated or unreadable, or the directory holds a legacy
            JSON artifact.
    """
    return LatticeArtifact(read_graph(path), read_tensors(Path(path, WEIGHTS)))


def read_graph(path: PathLike) -> str:
    """The graph's text, from a directory that has both of an artifact's files."""
    folder = Path(path)
    if folder.is_file() and folder.suffix.lower() == ".json":
        raise ValueError(f"{folder} is a legacy JSON manifest. {HOW_TO_CONVERT}")
    if not folder.is_dir():
        hint = f"; give the folder that holds {GRAPH}, not a file" if folder.exists() else ""
        raise ValueError(f"artifact directory does not exist: {folder}{hint}.")
    graph_file = folder / GRAPH
    if not graph_file.is_file():
        raise ValueError(f"{folder} has no {GRAPH}.{_what_it_holds(folder)}")
    if not (folder / WEIGHTS).is_file():
        raise ValueError(f"{folder} has no {WEIGHTS}, which is required even if empty.")
    if fault := limits.size_fault(graph_file.stat().st_size):
        raise ValueError(f"{graph_file}: {fault}")
    try:
        return graph_file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode()
        line, column = limits.position_at(before, len(before))
        raise ValueError(
            f"{graph_file}, line {line}, column {column}: the text is not UTF-8. Save it as UTF-8."
        ) from None


def _what_it_holds(folder: Path) -> str:
    names = sorted(file.name for file in folder.glob("*.json"))
    if CONFIG in names and "manifest.json" not in names:
        return " It looks like a model folder; 'mlx-lattice export' makes an artifact of it."
    if names:
        return (
            f" Found {', '.join(names[:3])}; a legacy JSON manifest cannot be loaded. "
            f"{HOW_TO_CONVERT}"
        )
    return ""
