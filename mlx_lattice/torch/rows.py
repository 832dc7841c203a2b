"""The coordinates of spconv's and TorchSparse's tensors, which are plain tensors open to writes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Self

import mlx.core as mx
import numpy as np
import torch

from mlx_lattice.compat.arrays import as_cells
from mlx_lattice.compat.output_rows import SHARED_MANAGER
from mlx_lattice.core.tensor import SparseTensor, layout_of, with_feats, wrap
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.layout import Layout, layout_for
from mlx_lattice.torch.exchange import exchange_for

# A `Rows` holds its tensor, so the tensor's id is not reused while it is listed.
_by_id: "weakref.WeakValueDictionary[int, Rows]" = weakref.WeakValueDictionary()


def _hollow(layout: Layout) -> SparseTensor:
    """Kernel maps live as long as some tensor lies on their rows."""
    return wrap(layout, mx.array(np.empty((layout.geometry.capacity, 0), np.float32)))


class Rows:
    """A tensor of coordinates, and the coordinate set that its values made when last seen.

    All the sparse tensors that hold one coordinate tensor share its `Rows`, and so its kernel maps.
    Those are freed with the last of them, even if a data set keeps the coordinates.
    """

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self._known: tuple[torch.Tensor, SparseTensor] | None = None
        _by_id[id(tensor)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows.of, (self.tensor,)

    @classmethod
    def of(cls, tensor: Any) -> "Rows":
        return _by_id.get(id(tensor)) or cls(tensor)

    @classmethod
    def exported(cls, layout: Layout, device: torch.device) -> Self:
        rows = cls(exchange_for(device).copied(layout.geometry.rows))
        rows._known = rows.tensor.clone(), _hollow(layout)
        return rows

    def dresser(self, name: str) -> Callable[[mx.array], SparseTensor]:
        """What puts features on the rows that the tensor holds now.

        The values are compared, since a tensor's version misses writes through ``data`` or NumPy
        and is absent in inference mode.
        """
        if not isinstance(self.tensor, torch.Tensor):
            raise ValueError(f"{name} is a {type(self.tensor).__name__}; pass a torch.Tensor.")
        if self._known is None or not torch.equal(self._known[0], self.tensor):
            cells = as_cells(self.tensor, name)
            layout = layout_for(Identity.of_arrays(SHARED_MANAGER, cells, 1, None))
            self._known = self.tensor.detach().clone(), _hollow(layout)
        return functools.partial(with_feats, self._known[1])

    def after(self, layout: Layout) -> "Rows":
        """The rows of a result that was computed from these: the same ones, unless it has moved."""
        if self._known is not None and layout_of(self._known[1]).geometry is layout.geometry:
            return self
        return self.exported(layout, self.tensor.device)
