"""The file names of a model folder and of an artifact, which must not overwrite each other."""

CONFIG = "config.json"
"""Only a model folder has this file."""

GRAPH = "graph.mlir"
"""Only an artifact has this file."""

WEIGHTS = "weights.safetensors"
"""Both have this file."""
