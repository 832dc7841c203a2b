"""Artifacts: models that run without their Python source.

An artifact is a directory that holds a graph in MLIR text (IR version 2) and safetensors weights.
`export_lattice_artifact` writes one from a model, and `load_lattice_program` makes it callable.
"""

from mlx_lattice.artifact.export import export_lattice_artifact
from mlx_lattice.artifact.io import LatticeArtifact, load_lattice_artifact, save_lattice_artifact
from mlx_lattice.artifact.plan import PlanArgument, PlanOperation, PlanOutput, RuntimePlan
from mlx_lattice.artifact.runtime import (
    LatticeProgram,
    compile_lattice_artifact,
    load_lattice_program,
)
from mlx_lattice.artifact.validation import (
    LatticeMLIRStatus,
    lattice_artifact_status,
    lattice_graph_operation_names,
    lattice_graph_status,
    validate_lattice_artifact,
    validate_lattice_graph,
)

__all__ = [
    "LatticeArtifact",
    "LatticeMLIRStatus",
    "LatticeProgram",
    "PlanArgument",
    "PlanOperation",
    "PlanOutput",
    "RuntimePlan",
    "compile_lattice_artifact",
    "export_lattice_artifact",
    "lattice_artifact_status",
    "lattice_graph_operation_names",
    "lattice_graph_status",
    "load_lattice_artifact",
    "load_lattice_program",
    "save_lattice_artifact",
    "validate_lattice_artifact",
    "validate_lattice_graph",
]
