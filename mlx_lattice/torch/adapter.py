"""The one adapter, which makes a function of `mlx_lattice.compat` a differentiable one of PyTorch.

The forward pass just calls the function. The backward pass traces it again under ``mx.vjp``. MLX
is lazy and the kernel maps are cached, so that computes only what the gradient needs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import torch
from torch.autograd import forward_ad

from mlx_lattice.backend import current_route
from mlx_lattice.backend.mlx_internals import retry_on_cpu
from mlx_lattice.compat import hosted
from mlx_lattice.compat.arrays import on_host
from mlx_lattice.compat.tensor import Tensor as Ported
from mlx_lattice.torch.exchange import CPU, Exchange, exchange_for
from mlx_lattice.torch.threads import rest_idle_threads

Arrays = Sequence[mx.array]


class Operand(NamedTuple):
    """A tensor that MLX reads in place and that gradients reach, such as features or a weight.

    Any other tensor among a function's arguments is copied, since the function may keep it.

    Attributes:
        tensor: The values.
        dress: Makes the function's argument of their array. It must not hold the tensor.
    """

    tensor: torch.Tensor
    dress: Callable[[mx.array], Any] | None = None


class Sparse:
    """The base of the libraries' sparse tensors."""

    def operand(self) -> Operand:
        """The features, and how they become the tensor of `mlx_lattice.compat`."""
        raise NotImplementedError


@functools.singledispatch
def raised(hollow: Ported, features: torch.Tensor, source: Any) -> Sparse:
    """A `hollowed` result, with its ``features``. ``source`` is the first sparse argument."""
    raise NotImplementedError


def hollowed(x: Any) -> Any:
    """A tensor of `mlx_lattice.compat` with no channels, which stands for its rows."""
    return x.replace_feature(mx.array(np.empty((len(x), 0), np.float32)))


@dataclass(frozen=True)
class _Place:
    """Where an operand stood among the arguments."""

    number: int
    dress: Callable[[mx.array], Any] | None


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Lists, tuples and dicts, with ``function`` applied to everything else in them."""
    if type(tree) in (list, tuple):
        return type(tree)(mapped(function, each) for each in tree)
    if type(tree) is dict:
        return {key: mapped(function, each) for key, each in tree.items()}
    return function(tree)


def _arrays_in(result: Any) -> list[mx.array]:
    leaves: list[Any] = []
    mapped(leaves.append, result)
    arrays = (x.native.feats if isinstance(x, Ported) else x for x in leaves)
    return [x for x in arrays if isinstance(x, mx.array)]


def _run(
    exchange: Exchange, function: Callable[[Arrays], Arrays], tensors: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[int]]:
    """The function's results, and which of them are new floats."""
    prepared = exchange.prepare(tensors)
    if prepared and current_route().name == "cpu":
        rest_idle_threads()
    # Held until the end, or MLX 0.32.3 on a Mac could put a result in an operand's memory.
    inputs = [exchange.to_mlx(tensor) for tensor in prepared]
    if any(array.dtype == mx.float64 for array in inputs):
        outputs = retry_on_cpu(lambda: function(inputs))
    else:
        outputs = function(inputs)
    mx.eval(outputs)
    unchanged = {id(array): tensor for array, tensor in zip(inputs, tensors, strict=True)}
    results, computed = [], []
    for array in outputs:
        if id(array) in unchanged:
            results.append(unchanged[id(array)])
        elif inputs and mx.issubdtype(array.dtype, mx.floating):
            computed.append(len(results))
            results.append(exchange.to_torch(array, prepared))
            prepared.append(results[-1])
        else:
            # Coordinates and indices are cached, and the caller may write to what it gets.
            results.append(exchange.copied(array))
    return results, computed


def _differentiated(
    device: torch.device,
    function: Callable[[Arrays], Arrays],
    tensors: Sequence[torch.Tensor],
    first: Callable[[Arrays], Arrays] | None = None,
    is_linear: bool = False,
) -> list[torch.Tensor]:
    """``function`` of tensors. ``first`` takes its place in the forward pass."""
    exchange = exchange_for(device)
    try:
        results, computed = _run(exchange, first or function, tensors)
    finally:
        exchange.finish()
    if computed and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        known = {number: results[number] for number in computed}
        attached = _Gradient.apply(function, known, is_linear, *tensors)
        for number, tensor in zip(computed, attached, strict=True):
            results[number] = tensor
    return results


class _Gradient(torch.autograd.Function):
    """Attaches results that are already known to the tensors that they came from."""

    @staticmethod
    def forward(
        ctx: Any, function: Any, results: dict[int, Any], is_linear: bool, *tensors: Any
    ) -> Any:
        ctx.function, ctx.computed = function, list(results)
        # Autograd does not watch `data` for writes.
        ctx.save_for_backward(*(tensor.data if is_linear else tensor for tensor in tensors))
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        function, computed, tensors = ctx.function, ctx.computed, ctx.saved_tensors
        count = len(tensors)
        wanted = [number for number in range(count) if ctx.needs_input_grad[3 + number]]

        def gradients(arrays: Arrays) -> Arrays:
            def of_wanted(*primals: mx.array) -> Arrays:
                given = dict(enumerate(arrays[:count])) | dict(zip(wanted, primals, strict=True))
                outputs = function(list(given.values()))
                return [outputs[number] for number in computed]

            return mx.vjp(of_wanted, [arrays[n] for n in wanted], list(arrays[count:]))[1]

        # Going through the adapter again gives derivatives of any order.
        found = _differentiated(cotangents[0].device, gradients, [*tensors, *cotangents])
        by_number = dict(zip(wanted, found, strict=True))
        return None, None, None, *(by_number.get(number) for number in range(count))


def _device_of(tensors: Sequence[torch.Tensor], default: torch.device) -> torch.device:
    devices = {tensor.device for tensor in tensors} or {default}
    if len(devices) > 1:
        raise ValueError(
            f"The features and parameters are on the devices {sorted(map(str, devices))}; move "
            f"them to one, with .to(device)."
        )
    return devices.pop()


def _refuse_recording(tensors: Sequence[torch.Tensor]) -> None:
    """These follow only PyTorch's own operations, and would take our results for constants."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record a sparse layer, which runs in MLX. Run the model as it "
            "is, or port it to MLX and export it from there."
        )
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError(
            "Sparse layers have no forward-mode derivative; use torch.autograd.functional.jvp."
        )


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    is_cast = is_on and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor


def call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    *,
    device: torch.device = CPU,
    is_product: bool = False,
    is_linear: bool = False,
) -> Any:
    """Call a function of MLX arrays and compat's tensors with PyTorch's, and get those back.

    Args:
        function: It must give the same results when the backward pass calls it again.
        args: Its arguments, in which `Sparse` tensors and each `Operand` are differentiated.
        kwargs: Its keyword arguments, likewise.
        device: Where the results go, if no operand tells.
        is_product: Whether autocast lowers its precision, as for PyTorch's own convolutions.
        is_linear: Whether its gradient is the same for any values of the operands. A program may
            then overwrite them before the backward pass, as it may in the original libraries.
    """
    if torch.compiler.is_dynamo_compiling():
        # As a decorator, this would import the compiler, which takes seconds.
        return torch.compiler.disable(call)(
            function, args, kwargs, device=device, is_product=is_product, is_linear=is_linear
        )
    tensors: list[torch.Tensor] = []
    sources: list[Sparse] = []

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Sparse):
            sources.append(leaf)
            leaf = leaf.operand()
        if isinstance(leaf, Operand):
            if not isinstance(leaf.tensor, torch.Tensor):
                raise ValueError(f"Got a {type(leaf.tensor).__name__}; pass a torch.Tensor.")
            tensors.append(_autocast(leaf.tensor) if is_product else leaf.tensor)
            return _Place(len(tensors) - 1, leaf.dress)
        return on_host(leaf).copy() if isinstance(leaf, torch.Tensor) else leaf

    traced = _Traced(function, *mapped(take, (tuple(args), kwargs or {})))
    _refuse_recording(tensors)
    device = _device_of(tensors, device)
    results = iter(_differentiated(device, traced.again, tensors, traced.first, is_linear))

    def give(leaf: Any) -> Any:
        if isinstance(leaf, Ported):
            return raised(leaf, next(results), sources[0] if sources else None)
        return next(results) if leaf is _ARRAY else leaf

    return mapped(give, traced.outline)


_ARRAY = object()


class _Traced:
    """A call with its operands taken out. It holds no features, and so may outlive them."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function, self.arguments = function, (args, kwargs)
        # The result without its values. It also keeps alive the maps that a second call must find.
        self.outline: Any = None

    def _result(self, arrays: Arrays) -> Any:
        def put(leaf: Any) -> Any:
            if not isinstance(leaf, _Place):
                return leaf
            return leaf.dress(arrays[leaf.number]) if leaf.dress else arrays[leaf.number]

        args, kwargs = mapped(put, self.arguments)
        return self.function(*args, **kwargs)

    def first(self, arrays: Arrays) -> Arrays:
        def emptied(leaf: Any) -> Any:
            if isinstance(leaf, Ported):
                return hollowed(leaf)
            return _ARRAY if isinstance(leaf, mx.array) else leaf

        result = self._result(arrays)
        self.outline = mapped(emptied, result)
        return _arrays_in(result)

    def again(self, arrays: Arrays) -> Arrays:
        return _arrays_in(self._result(arrays))


def operand(tensor: torch.Tensor | None) -> Operand | None:
    return None if tensor is None else Operand(tensor)


def lifted(function: Callable[..., Any], *, is_linear: bool = False) -> Callable[..., Any]:
    """A function of compat's sparse tensors, as one of PyTorch's."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(function, args, kwargs, is_linear=is_linear)

    return wrapper


def _as_tensor(values: Any, name: str) -> torch.Tensor:
    # PyTorch refuses NumPy's reversed views, and would share a result with the caller's array.
    return (
        torch.from_numpy(values.copy())
        if isinstance(values, np.ndarray)
        else torch.as_tensor(values)
    )


_TORCH = hosted.Library(_as_tensor, torch.cat, torch.stack)


def on_the_host(function: Callable[..., Any], module: str) -> Callable[..., Any]:
    """A voxelising or collating function that gives tensors. It never starts MLX.

    It is pickled, as a data loader's collate function must be, as a member of ``module``.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with hosted.results_in(_TORCH):
            return function(*args, **kwargs)

    wrapper.__module__ = module
    return wrapper
