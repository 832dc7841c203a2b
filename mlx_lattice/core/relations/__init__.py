"""Kernel shapes, and the records that show which rows a kernel links."""

from mlx_lattice.core.relations.specs import KernelSpec
from mlx_lattice.core.relations.views import (
    KernelRelation,
    NeighborEdges,
    NeighborRelation,
    RelationCSRView,
    RelationEdges,
    RelationImplicitGemmView,
    RelationKind,
    RelationSortedImplicitGemmView,
    RelationView,
    SparseRelationContract,
)

__all__ = [
    "KernelRelation",
    "KernelSpec",
    "NeighborEdges",
    "NeighborRelation",
    "RelationCSRView",
    "RelationEdges",
    "RelationImplicitGemmView",
    "RelationKind",
    "RelationSortedImplicitGemmView",
    "RelationView",
    "SparseRelationContract",
]
