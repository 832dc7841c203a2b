"""An MLX module with the habits of a PyTorch one."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import mlx.core as mx
import mlx.nn

from mlx_lattice._util.checkpoints import Checkpoint, is_array, read_checkpoint, to_mlx
from mlx_lattice.backend.mlx_internals import PartlyFrozen, set_training, snapshot
from mlx_lattice.compat.arrays import as_array, cast, dtype_among
from mlx_lattice.compat.nn.children import Children, children_first, descendants
from mlx_lattice.convert.names import LoadReport, Slot, assign_all, nesting_prefix, slots_of
from mlx_lattice.convert.spconv_layouts import WeightLayout, as_krsc, layouts_of
from mlx_lattice.nn.module import Module as NativeModule

__all__ = ["Module", "Parameter", "load_state_dict", "state_dict"]


def state_dict(model: mlx.nn.Module) -> dict[str, mx.array]:
    """List a module's parameters and buffers under the names that PyTorch would use.

    Args:
        model: Any MLX module.
    """
    return {name: snapshot(slot.saved) for name, slot in slots_of(model).items()}


def _in_present_layout(
    slots: Mapping[str, Slot], state: dict[str, mx.array], stated: WeightLayout | None
) -> dict[str, mx.array]:
    """``state``, with the kernels of an older spconv turned into those of today's."""
    wanted = {
        key: slot.value.shape
        for key, slot in slots.items()
        if key in state and slot.key == "weight" and hasattr(slot.owner, "conv1x1")
        if slot.value.dtype != mx.uint32 and state[key].ndim == slot.value.ndim
    }
    return state | {
        key: as_krsc(state[key], layout, is_matrix=slots[key].owner.conv1x1)
        for key, layout in layouts_of(state, wanted, stated, {}).items()
    }


def load_state_dict(
    model: mlx.nn.Module,
    state_dict: Checkpoint,
    strict: bool = True,
    *,
    weight_layout: WeightLayout | None = None,
) -> LoadReport:
    """Load weights as they are into any MLX module. On an error the model is unchanged.

    Args:
        model: Built from the layers of `mlx_lattice.compat`.
        state_dict: MLX, NumPy or PyTorch arrays by name, or a file for
            `mlx_lattice.convert.read_checkpoint`. Nesting and ``module.`` are undone.
        strict: Whether a missing or unexpected key is an error.
        weight_layout: How spconv stored its kernels, for when their shapes do not tell: ``KRSC``
            (2.2 and later), ``RSCK`` (spconv 1) or ``RSKC`` (2.0 and 2.1).
    """
    slots = slots_of(model)
    if isinstance(state_dict, Mapping) and (not state_dict or slots.keys() & state_dict.keys()):
        state = {key: to_mlx(value, key) for key, value in state_dict.items()}
    else:
        state = read_checkpoint(state_dict)
        prefix = nesting_prefix(slots, state)
        state = {prefix + key: value for key, value in state.items()}
    report = assign_all(slots, _in_present_layout(slots, state, weight_layout), strict)
    mx.eval(model.parameters())
    return report


def Parameter(data: Any, requires_grad: bool = True) -> mx.array:
    """Return an array as it is, since every array that an MLX module holds is a parameter.

    Args:
        data: An MLX, NumPy or PyTorch array.
        requires_grad: It must be true. For a constant, use ``register_buffer`` or ``freeze``.
    """
    if not requires_grad:
        raise ValueError("requires_grad is False; use register_buffer, or the module's freeze.")
    return as_array(data, "data")


class Module(PartlyFrozen, NativeModule):
    """An ``mlx.nn.Module`` that runs ``forward`` when called, and has PyTorch's state dict.

    ``parameters`` and ``children`` keep their MLX meanings, on which MLX's optimisers and
    transforms rely.
    """

    # Whether it is a single layer, which `Sequential` may fuse with those beside it.
    _fuses = False
    _buffers: frozenset[str] = frozenset()
    _unsaved: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A ported container indexes its children by number, and MLX reads any module by name.
        if by_number := vars(cls).get("__getitem__"):

            @functools.wraps(by_number)
            def item(self: Module, key: Any) -> Any:
                is_name = isinstance(key, str) and dict.__contains__(self, key)
                return dict.__getitem__(self, key) if is_name else by_number(self, key)

            cls.__getitem__ = item  # type: ignore[method-assign, assignment]

    def __setattr__(self, key: str, value: Any) -> None:
        # MLX would drop a parameter that is given another library's array.
        is_parameter = isinstance(self.get(key), mx.array) or key in ("weight", "bias", "kernel")
        if is_parameter and is_array(value):
            value = as_array(value, key)
        if key in self._unsaved:
            self._configure(**{key: value})
        else:
            super().__setattr__(key, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method; define one.")

    # An MLX module is a dict, which would be false when empty and equal to any other empty one.
    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _configure(self, **settings: Any) -> None:
        """Set attributes that MLX would otherwise search for parameters, such as lists."""
        vars(self).update(settings)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode."""
        return super().training

    @training.setter
    def training(self, mode: bool) -> None:
        set_training(self, mode)

    def add_module(self, name: str, module: mlx.nn.Module | None) -> None:
        """Add a child under ``name``."""
        if not name or "." in name:
            raise ValueError(f"name is {name!r}; it must be non-empty and have no dot.")
        setattr(self, name, module)

    def register_parameter(self, name: str, param: mx.array | None) -> None:
        """Add a trainable array, or None, under ``name``."""
        setattr(self, name, None if param is None else as_array(param, name))

    def register_buffer(self, name: str, tensor: mx.array | None, persistent: bool = True) -> None:
        """Add an array that is never trained. Unless ``persistent``, it is not saved either."""
        if not persistent:
            self._unsaved = self._unsaved | {name}
            return self.register_parameter(name, tensor)
        self.register_parameter(name, tensor)
        self._buffers = self._buffers | {name}

    def always_frozen(self) -> Iterable[str]:
        """The buffers, which stay frozen when the module is unfrozen."""
        return self._buffers

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze or freeze every parameter."""
        (self.unfreeze if requires_grad else self.freeze)()
        return self

    def named_children(self) -> Iterator[tuple[str, mlx.nn.Module]]:
        """The modules that this one holds directly, in order."""
        return ((name, child) for name, child in dict.items(self) if self.is_module(child))

    @property
    def _modules(self) -> Children:
        return Children(self)

    def named_modules(
        self, prefix: str = "", remove_duplicate: bool = True
    ) -> list[tuple[str, mlx.nn.Module]]:
        """This module and all that it holds, with their dotted names, in PyTorch's order."""
        return list(descendants(self, prefix, set() if remove_duplicate else None))

    def modules(self) -> list[mlx.nn.Module]:
        """This module and all that it holds, in PyTorch's order."""
        return [module for _, module in self.named_modules()]

    def apply(self, map_fn: Callable[[Any], Any], filter_fn: Any = None) -> Self:
        """Call a function on each module, children first, as PyTorch does.

        A function that turns an array into an array replaces each parameter instead, as in MLX.
        """
        if filter_fn is not None or self._visit_unless_of_arrays(map_fn):
            super().apply(map_fn, filter_fn)
        return self

    def _visit_unless_of_arrays(self, function: Callable[[Any], Any]) -> bool:
        """Try a function on the modules, and say whether it is meant for the arrays."""
        first, *others = children_first(self)
        try:
            answer = function(first)
        except Exception:
            if not self._maps_arrays(function):
                raise
            return True
        maps_arrays = answer is not None and self._maps_arrays(function)
        # A function that passes over what it does not know could be of either kind.
        if answer is first or not maps_arrays:
            for module in others:
                function(module)
        return maps_arrays

    def _maps_arrays(self, function: Callable[[Any], Any]) -> bool:
        sample = next((snapshot(slot.value) for slot in slots_of(self).values()), mx.ones(1))
        try:
            return isinstance(function(sample), mx.array)
        except Exception:
            return False

    def _named_arrays(self, buffers: bool) -> Iterator[tuple[str, mx.array]]:
        for name, slot in slots_of(self).items():
            if (slot.key in getattr(slot.owner, "_buffers", ())) == buffers:
                yield name, slot.value

    def named_parameters(self) -> Iterator[tuple[str, mx.array]]:
        """Each parameter with its dotted name."""
        return self._named_arrays(buffers=False)

    def named_buffers(self) -> Iterator[tuple[str, mx.array]]:
        """Each buffer with its dotted name."""
        return self._named_arrays(buffers=True)

    def state_dict(self) -> dict[str, mx.array]:
        """The parameters and buffers, with the names and shapes of the original library."""
        return state_dict(self)

    def load_state_dict(
        self,
        state_dict: Checkpoint,
        strict: bool = True,
        *,
        weight_layout: WeightLayout | None = None,
    ) -> LoadReport:
        """Load the original library's weights as they are; see `load_state_dict`."""
        return load_state_dict(self, state_dict, strict, weight_layout=weight_layout)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Cast the float parameters, if a dtype is given. A device has no effect."""
        dtype = dtype_among(*args, *kwargs.values())
        if dtype is not None:
            super().apply(lambda x: cast(x, dtype) if mx.issubdtype(x.dtype, mx.floating) else x)
        return self

    def cuda(self, device: Any = None) -> Self:
        """The module itself: MLX arrays are not tied to a device."""
        return self

    def cpu(self) -> Self:
        """The module itself: MLX arrays are not tied to a device."""
        return self

    def half(self) -> Self:
        """Cast the parameters to float16."""
        return self.to(mx.float16)

    def double(self) -> Self:
        """Cast the parameters to float64."""
        return self.to(mx.float64)

    def float(self) -> Self:
        """Cast the parameters to float32."""
        return self.to(mx.float32)


Layer = Callable[..., Any]
