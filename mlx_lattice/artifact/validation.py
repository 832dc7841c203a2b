"""Checking a graph without running it. Weights are checked when a program is built and called.

``lattice_opt``, elsewhere the path of an external verifier, is accepted and has no effect.
"""

from dataclasses import dataclass

from mlx_lattice._util.files import PathLike
from mlx_lattice.artifact._verifier import verified
from mlx_lattice.artifact.io import LatticeArtifact, _read_graph

__all__ = [
    "LatticeMLIRStatus",
    "lattice_artifact_status",
    "lattice_graph_operation_names",
    "lattice_graph_status",
    "validate_lattice_artifact",
    "validate_lattice_graph",
]


@dataclass(frozen=True)
class LatticeMLIRStatus:
    """The verifier's verdict. ``diagnostics`` has one line per fault."""

    valid: bool
    diagnostics: str = ""


def _graph_of(artifact: LatticeArtifact | PathLike) -> str:
    return artifact.graph if isinstance(artifact, LatticeArtifact) else _read_graph(artifact)


def validate_lattice_graph(graph: str, *, lattice_opt: PathLike | None = None) -> None:
    """Raise a ValueError with the line, column and cause of each fault in ``graph``."""
    verified(graph)


def validate_lattice_artifact(
    artifact: LatticeArtifact | PathLike, *, lattice_opt: PathLike | None = None
) -> None:
    """`validate_lattice_graph` on the graph of a loaded artifact or of a directory."""
    verified(_graph_of(artifact))


def lattice_graph_status(graph: str, *, lattice_opt: PathLike | None = None) -> LatticeMLIRStatus:
    """The verdict on ``graph``, returned instead of raised."""
    try:
        verified(graph)
    except ValueError as error:
        return LatticeMLIRStatus(False, str(error))
    return LatticeMLIRStatus(True)


def lattice_artifact_status(
    artifact: LatticeArtifact | PathLike, *, lattice_opt: PathLike | None = None
) -> LatticeMLIRStatus:
    """`lattice_graph_status` on the graph of a loaded artifact or of a directory."""
    return lattice_graph_status(_graph_of(artifact))


def lattice_graph_operation_names(graph: str) -> tuple[str, ...]:
    """Verify ``graph`` and list its operations' full names in order, without ``return``."""
    return tuple(op.name.text for op in verified(graph).functions[0].operations)
