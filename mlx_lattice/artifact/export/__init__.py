"""Exporting a model as an artifact, by tracing it.

`tracer` records each of our operations as the model calls it, and `raw_ops` recovers the plain MLX
operations between them. `builder` prints the graph, and `comparison` checks it against the model.
"""

from mlx_lattice.artifact.export.exporter import export_lattice_artifact

__all__ = ["export_lattice_artifact"]
