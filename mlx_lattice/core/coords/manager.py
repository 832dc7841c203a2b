"""The coordinate manager: keys for coordinate sets, and the relations between them."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.relations.building import relate, spec_for, transposed_view
from mlx_lattice.core.relations.views import KernelRelation, RelationImplicitGemmView
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.engine.identity import CoordinateMapKey, Identity, Registry
from mlx_lattice.engine.kernel import KernelSpec

__all__ = ["CoordinateManager", "CoordinateMapKey"]


class CoordinateManager(Registry):
    """Gives coordinate sets their keys, and lists the kernel maps between them.

    Every `SparseTensor` has a manager, which the tensors made from it share, so most programs never
    create one. It keeps nothing alive: a set and its kernel maps are freed with its last tensor or
    key. Asking for the same relation again returns the same object.
    """

    def __init__(self) -> None:
        super().__init__()
        # By source and then by target, which is the source again if there is none.
        self._relations: weakref.WeakKeyDictionary[Identity, Any] = weakref.WeakKeyDictionary()

    def _cached(
        self,
        build: Callable[..., Any],
        source: Identity,
        *options: Hashable,
        target: Identity | None = None,
        pin: bool = False,
    ) -> Any:
        """``build(source, *options, target)``, kept while both identities live.

        With ``pin``, nothing else holds the target: the result does, and is cached only weakly.
        """
        by_target = self._relations.setdefault(source, weakref.WeakKeyDictionary())
        cache, key = by_target.setdefault(target or source, {}), (build, *options)
        result = cache.get(key)
        result = result() if isinstance(result, weakref.ref) else result
        if result is None:
            result = build(source, *options, target)
            if pin:
                vars(result)["_target"] = target
            cache[key] = weakref.ref(result) if pin else result
        return result

    def insert_coords(
        self, coords: mx.array, stride: PerAxis = 1, active_rows: mx.array | None = None
    ) -> CoordinateMapKey:
        """Register a coordinate set, which then lives as long as its key.

        Args:
            coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first.
            stride: The size of a cell, by which ``coords`` is already divided.
            active_rows: ``(1,)`` int32, the number of rows of ``coords`` that are not padding. None
                means all.

        Returns:
            The set's key. The same array objects give the same key, unless they have been written
            to since.
        """
        return Identity.of_arrays(self, coords, stride, active_rows).key

    def owns(self, key: CoordinateMapKey) -> bool:
        """Whether a key names one of this manager's sets.

        Args:
            key: A key from any manager.
        """
        return Identity.find(self, key) is not None

    def coords(self, key: CoordinateMapKey) -> mx.array:
        """The ``(N, 1 + D)`` coordinate array of a set.

        Args:
            key: The set's key.
        """
        return Identity.of_key(self, key).coords

    def active_rows(self, key: CoordinateMapKey) -> mx.array:
        """The ``(1,)`` count of a set's rows that are not padding.

        Args:
            key: The set's key.
        """
        return Identity.of_key(self, key).active_rows

    def inverse_map(self, source: CoordinateMapKey, target: CoordinateMapKey) -> mx.array:
        """Find the rows of one set in another.

        Args:
            source: The key of the set to search.
            target: The key of the set whose rows are looked up.

        Returns:
            For each row of ``target``, the equal active row of ``source``, or −1.
        """
        rows = Identity.of_key(self, source, "source").geometry
        queries = Identity.of_key(self, target, "target").geometry
        rows.require_ndim(queries, "source", "target")
        return queries.cleared(backend.lookup_rows(rows.index, queries.rows), -1)

    def kernel_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> KernelRelation:
        """List the kernel map of a forward convolution.

        Args:
            key: The key of the input's coordinates.
            kernel_size: The kernel's size, as one int or one for each axis.
            stride: The factor by which the resolution falls.
            padding: Moves the window towards negative coordinates. An odd kernel is already centred
                with 0.
            dilation: The spacing of the kernel's taps, in cells.
        """
        source = Identity.of_key(self, key)
        spec = spec_for(source, kernel_size, stride, padding, dilation)
        return self._cached(relate, source, spec, "forward")

    def submanifold_kernel_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
    ) -> KernelRelation:
        """List the kernel map of a submanifold convolution.

        Args:
            key: The key of the input's coordinates.
            kernel_size: The kernel's size, as one odd int or one for each axis.
            dilation: The spacing of the kernel's taps, in cells.
        """
        source = Identity.of_key(self, key)
        spec = spec_for(source, kernel_size, dilation=dilation)
        return self._cached(relate, source, spec, "submanifold")

    def target_kernel_relation(
        self,
        key: CoordinateMapKey,
        target_key: CoordinateMapKey,
        *,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> KernelRelation:
        """List the kernel map of a forward convolution onto given output voxels.

        Args:
            key: The key of the input's coordinates.
            target_key: The key of the output's coordinates.
            kernel_size: The kernel's size, as one int or one for each axis.
            stride: The factor by which the resolution falls.
            padding: Moves the window towards negative coordinates. An odd kernel is already centred
                with 0.
            dilation: The spacing of the kernel's taps, in cells.
        """
        source, target = Identity.of_key(self, key), Identity.of_key(self, target_key, "target_key")
        spec = spec_for(source, kernel_size, stride, padding, dilation)
        return self._cached(relate, source, spec, "target", target=target)

    def transposed_kernel_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> KernelRelation:
        """List the kernel map of a transposed convolution, onto every cell that it reaches.

        Args:
            key: The key of the input's coordinates.
            kernel_size: The kernel's size, as one int or one for each axis.
            stride: The factor by which the resolution rises.
            padding: Moves the outputs towards negative coordinates.
            dilation: The spacing of the kernel's taps, in cells.
        """
        source = Identity.of_key(self, key)
        spec = spec_for(source, kernel_size, stride, padding, dilation)
        return self._cached(relate, source, spec, "transposed")

    def generative_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
    ) -> KernelRelation:
        """List the kernel map of a generative transposed convolution.

        Args:
            key: The key of the input's coordinates.
            kernel_size: The kernel's size, as one int or one for each axis.
            stride: The factor by which the resolution rises.
        """
        source = Identity.of_key(self, key)
        spec = spec_for(source, kernel_size, stride)
        return self._cached(relate, source, spec, "generative")

    def target_transposed_view(
        self,
        key: CoordinateMapKey,
        target_key: CoordinateMapKey,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> RelationImplicitGemmView:
        """Tabulate the kernel map of a transposed convolution onto given output voxels.

        Args:
            key: The key of the input's coordinates.
            target_key: The key of the output's coordinates.
            kernel_size: The kernel's size, as one int or one for each axis.
            stride: The factor by which the resolution rises.
            padding: Moves the outputs towards negative coordinates.
            dilation: The spacing of the kernel's taps, in cells.
        """
        source, target = Identity.of_key(self, key), Identity.of_key(self, target_key, "target_key")
        spec = spec_for(source, kernel_size, stride, padding, dilation)
        return self._cached(transposed_view, source, spec, target=target)


def relation_onto(source: Identity, spec: KernelSpec, target: Identity, *, pin: bool) -> Any:
    """`CoordinateManager.target_kernel_relation` of identities; see `_cached` for ``pin``."""
    return source.manager._cached(relate, source, spec, "target", target=target, pin=pin)
