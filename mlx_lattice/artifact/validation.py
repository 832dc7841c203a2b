"""Checking a graph without running it. Weights are checked when a program is built and called."""

from dataclasses import dataclass

from mlx_lattice._util.files import PathLike
from mlx_lattice.artifact.format.verifier import verified
from mlx_lattice.artifact.io import LatticeArtifact, read_graph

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
    """The verifier's verdict on a graph.

    Attributes:
        valid: Whether the graph is valid IR version 2.
        diagnostics: One line for each fault, with its line, column and cause.
    """

    valid: bool
    diagnostics: str = ""


def _graph_of(artifact: LatticeArtifact | PathLike) -> str:
    return artifact.graph if isinstance(artifact, LatticeArtifact) else read_graph(artifact)


def validate_lattice_graph(graph: str) -> None:
    """Check that a graph is valid IR version 2.

    Args:
        graph: MLIR text.

    Raises:
        ValueError: It is not. The message gives the line, column and cause of up to 20 faults.
    """
    verified(graph)


def validate_lattice_artifact(artifact: LatticeArtifact | PathLike) -> None:
    """Check an artifact's graph as `validate_lattice_graph` does. Its weights are not read.

    Args:
        artifact: A loaded artifact, or the path of its directory.
    """
    verified(_graph_of(artifact))


def lattice_graph_status(graph: str) -> LatticeMLIRStatus:
    """Check a graph, and return its faults instead of raising them.

    Args:
        graph: MLIR text.
    """
    try:
        verified(graph)
    except ValueError as error:
        return LatticeMLIRStatus(False, str(error))
    return LatticeMLIRStatus(True)


def lattice_artifact_status(artifact: LatticeArtifact | PathLike) -> LatticeMLIRStatus:
    """Check an artifact's graph, and return its faults. A missing file is still a ValueError.

    Args:
        artifact: A loaded artifact, or the path of its directory.
    """
    return lattice_graph_status(_graph_of(artifact))


def lattice_graph_operation_names(graph: str) -> tuple[str, ...]:
    """Verify a graph and list its operations.

    Args:
        graph: MLIR text.

    Returns:
        Full names such as ``lattice.conv3d``, in the graph's order and without ``return``.
    """
    return tuple(op.name.text for op in verified(graph).functions[0].operations)
