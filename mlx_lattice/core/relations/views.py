"""The records that show which rows a kernel or a search links. Convolution needs none of them."""

from mlx_lattice.core.relations._kernel import KernelRelation
from mlx_lattice.core.relations._neighbors import NeighborRelation
from mlx_lattice.core.relations._parts import (
    NeighborEdges,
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
