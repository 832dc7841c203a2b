"""Running an artifact, by calling `mlx_lattice.ops` for each operation of its plan."""

from mlx_lattice.artifact.runtime.program import (
    LatticeProgram,
    compile_lattice_artifact,
    load_lattice_program,
)

__all__ = ["LatticeProgram", "compile_lattice_artifact", "load_lattice_program"]
