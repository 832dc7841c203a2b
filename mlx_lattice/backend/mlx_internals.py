"""Everything that we assume of MLX beyond its documentation.

``tests/backend/test_mlx_internals.py`` has a test for each assumption, so a release of MLX that
breaks one fails there by name.
"""

import copy
import ctypes
import functools
import importlib
import io
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn
import numpy as np
from mlx.utils import tree_flatten

_ANY_ARRAY = mx.array(0.0)


class Constant(int):
    """An object that MLX's transforms carry along, beside the arrays of their arguments.

    Transforms look inside tuples, lists and dicts, and rebuild a tuple that has ``_fields`` as
    ``cls(*items)``. Of other values ``mx.compile`` takes only numbers and text. It passes them on
    as they are, attributes included, and traces again whenever their value differs.
    """


def snapshot(array: Any) -> Any:
    """An array with the present values of ``array``, at no cost. None stays None.

    Writing to an ``mx.array`` binds that Python object to a new node of the graph, and leaves the
    old node, which the copy holds, as it was.
    """
    return array if array is None else array.__copy__()


@functools.cache
def _graph_probe() -> Any:
    """The C++ extension, which sees more of MLX's graph than Python does; None if it is missing."""
    try:
        return importlib.import_module("mlx_lattice.backend.cpu.extension").native
    except ImportError as error:
        warnings.warn(
            f"mlx-lattice cannot load its C++ extension: {error}. To mend it, run: mlx-lattice "
            "rebuild. Until then results are right, but training takes more memory on every "
            "device, and work on the CPU takes the slow reference route.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


def can_see_graph() -> bool:
    """Whether `node_of` and `is_differentiated` work, and `in_transform` is exact."""
    return _graph_probe() is not None


def in_transform() -> bool:
    """Whether one of MLX's transforms may be tracing the caller."""
    probe = _graph_probe()
    return probe is None or probe.in_transform()


def node_of(array: mx.array) -> int:
    """Names the node of the graph that ``array`` stands for, as long as that node lives."""
    return _graph_probe().identity_of(array)


def is_differentiated(array: mx.array) -> bool:
    """Whether ``array`` is an argument of ``mx.grad``, or a view or a cast of one."""
    return _graph_probe().is_differentiated(array)


def terms_of_sum(array: mx.array) -> list[mx.array]:
    """The two operands, broadcast and cast, if ``array`` is an unevaluated sum; otherwise none.

    MLX hands a gradient rule such a sum when the rule's output had several readers.
    """
    return _graph_probe().terms_of_sum(array) if can_see_graph() else []


def follows_argument(array: Any) -> bool:
    """Whether this may be an array computed from an argument of a transform that is tracing."""
    if not (isinstance(array, mx.array) and in_transform()):
        return False
    return not can_see_graph() or _graph_probe().is_tracer(array) or bool(_unmarked_tracers(array))


def _arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for leaf in dict(tree_flatten(tree)).values() if isinstance(leaf, mx.array)]


def _unmarked_tracers(tree: Any) -> list[mx.array]:
    """The arrays behind ``tree`` that a transform may be tracing, although MLX has forgotten it.

    An inner ``mx.grad`` or ``mx.jvp`` unmarks all that its result depends on. Evaluating such an
    array cuts it from the graph, and the outer gradient through it becomes 0.
    """
    if not (can_see_graph() and in_transform()):
        return []
    return _graph_probe().unmarked_tracers(_arrays_in(tree))


def in_gradient_rule() -> bool:
    """Whether MLX is calling the gradient rule of a primitive, as that of ``mx.checkpoint``.

    Meanwhile it treats every array as an argument of ``mx.grad``, and refuses ``async_eval``.
    """
    if can_see_graph():
        return is_differentiated(_ANY_ARRAY)
    try:
        mx.async_eval(mx.negative(_ANY_ARRAY, stream=mx.cpu))
    except ValueError:
        return True
    return False


def has_captured_argument(outputs: Any, inputs: Any) -> bool:
    """Whether ``outputs`` depend on an argument of ``mx.grad`` other than by way of ``inputs``.

    Both are trees of arrays. Without the extension, the answer is that they may.
    """
    sides = _arrays_in(outputs), _arrays_in(inputs)
    return not can_see_graph() or _graph_probe().has_captured_argument(*sides)


def random_key() -> mx.array:
    """The state of this thread's random numbers."""
    return snapshot(mx.random.state[0])  # type: ignore[index]


def set_random_key(key: mx.array) -> None:
    """Return to a `random_key`. The state cannot be assigned, but its array can be written to."""
    mx.random.state[0][:] = key  # type: ignore[index]


def borrow(address: int, shape: Sequence[int], dtype: mx.Dtype, owner: Any) -> mx.array | None:
    """An array over the contiguous host memory of ``owner``, which MLX never writes to.

    MLX finds an array's values at an offset from its buffer, however far that leads. A GPU would
    not, so there the result is None. With Metal, ``mx.asarray`` shares host memory by itself.
    """
    if not can_see_graph() or mx.is_available(mx.Device(mx.gpu)):
        return None
    return _graph_probe().borrow(address, shape, dtype, owner)


def return_borrowed() -> None:
    """Let go of the owners whose memory no array uses any more."""
    if can_see_graph():
        _graph_probe().return_unused()


def settle(*trees: Any) -> bool:
    """Start evaluating the arrays in ``trees``; return False if they are traced and cannot be.

    Whatever is cached must be settled: a lazy array cannot be evaluated by another thread, and it
    keeps its whole graph alive. MLX tells that an array is traced only by the text of an exception.
    """
    require_unforked()
    if unmarked := _unmarked_tracers(trees):
        _graph_probe().mark_tracers(unmarked, True)
    try:
        try:
            mx.async_eval(trees)
        except ValueError:
            # Under mx.grad, what depends on a differentiated input evaluates only in this way.
            mx.eval(trees)
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return False
    except RuntimeError as error:
        if "without a primitive" not in str(error):
            raise
        raise ValueError(
            "These coordinates were traced by mx.compile and have left the compiled function "
            "inside a SparseTensor. Return coords, feats and active_rows from it instead, and "
            "build the tensor outside."
        ) from None
    finally:
        if unmarked:
            _graph_probe().mark_tracers(unmarked, False)
    return True


def guarded(values: mx.array, wrong: mx.array, message: str) -> mx.array:
    """``values``, whose evaluation fails with ``message`` if ``wrong`` is traced and anywhere true.

    The caller checks a ``wrong`` that is not traced. Evaluation waits for the check, since a GPU
    would go on with the wrong values, and MLX would raise the error only in some later call.
    """
    if not (wrong.size and in_transform()) or settle(wrong):
        return values
    if not can_see_graph():
        raise ValueError(
            "Traced coordinates and indices are checked by the C++ extension, which did not load. "
            "Build the tensor outside the compiled function, or run: mlx-lattice rebuild"
        )
    zero = _graph_probe().fail_if(mx.stop_gradient(wrong).any(), message)
    return values + zero.astype(values.dtype)


def search_sorted(sequence: mx.array, values: mx.array, side: Any = "left") -> mx.array:
    """``mx.searchsorted`` of integers, with the rule for a mapped ``sequence`` that MLX lacks."""
    if not follows_argument(sequence):
        return mx.searchsorted(sequence, values, side=side)

    def mapped(operands: list[mx.array], axes: list[int | None]) -> tuple[mx.array, int]:
        each = unstacked(operands, axes)
        return mx.stack([search_sorted(one[0], one[1], side) for one in each]), 0

    search: Any = mx.custom_function(lambda both: mx.searchsorted(both[0], both[1], side=side))
    search.vmap(mapped)
    return search([mx.stop_gradient(sequence), mx.stop_gradient(values)])


def unstacked(arrays: Sequence[mx.array], axes: Sequence[int | None]) -> Iterator[list[mx.array]]:
    """What a ``vmap`` rule is given, as the arrays of each position in turn."""
    pairs = list(zip(arrays, axes, strict=True))
    length = next(array.shape[axis] for array, axis in pairs if axis is not None)
    for position in range(length):
        yield [array if axis is None else mx.take(array, position, axis) for array, axis in pairs]


def is_pending(array: mx.array) -> bool:
    """Whether ``array`` is yet to be evaluated. Evaluation drops its operation from the graph."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, array)
    return "->" in drawing.getvalue()


def read_back(array: mx.array) -> np.ndarray | None:
    """The values of ``array`` on the host, or None if it is traced. This waits for the device."""
    return np.asarray(array) if settle(array) else None


_is_stranded = False


def _after_fork() -> None:
    """MLX computes in worker threads, which a fork does not copy.

    In the child, any array that belongs to one of the parent's streams would wait for ever.
    """
    global _is_stranded
    if sys.platform == "darwin":
        # Even a new stream would touch Metal, which does not survive a fork.
        _is_stranded = True
        return
    # The child's own arrays get a live stream, whose number also tells whether the parent had any.
    stream = mx.new_stream(mx.cpu)
    mx.set_default_stream(stream)
    _is_stranded = stream_number(stream) > 0


os.register_at_fork(after_in_child=_after_fork)


def stream_number(stream: mx.Stream) -> int:
    """How many streams were made before this one. Only its ``repr`` shows that."""
    return int(repr(stream).rstrip(")").rpartition(" ")[2])


def require_unforked() -> None:
    """Turn the hang that awaits a forked child into an error."""
    if _is_stranded:
        raise RuntimeError(
            "This process was forked after MLX had started, and MLX's threads do not survive a "
            "fork. Start workers with multiprocessing.get_context('spawn')."
        )


_Result = TypeVar("_Result")
_device_lock = threading.Lock()
# The threads that have made the CPU the default device, each with the device that it replaced.
_borrowers: list[tuple[int, mx.Device]] = []


def intended_device() -> mx.Device:
    """MLX's default device, as it would be if no other thread were in `retry_on_cpu`."""
    with _device_lock:
        if not _borrowers or any(thread == threading.get_ident() for thread, _ in _borrowers):
            return mx.default_device()
        return _borrowers[0][1]


def retry_on_cpu(function: Callable[[], _Result]) -> _Result:
    """Call ``function``; if MLX refuses it on the GPU, call it again with the CPU as the default.

    MLX refuses when an operation is recorded, with an error that names the GPU. Its default streams
    are per thread but its default device is not, and ``mx.stream`` sets that too. Overlapping
    ``mx.stream`` blocks of two threads would restore each other's device, so we count the threads.
    """
    try:
        return function()
    except ValueError as error:
        if "GPU" not in str(error):
            raise
    with _device_lock:
        borrower = threading.get_ident(), _borrowers[0][1] if _borrowers else mx.default_device()
        _borrowers.append(borrower)
        mx.set_default_device(mx.Device(mx.cpu))
    try:
        return function()
    finally:
        with _device_lock:
            _borrowers.remove(borrower)
            if not _borrowers:
                mx.set_default_device(borrower[1])


def initialize(new: mx.array, array: mx.array) -> None:
    """``mx.array.__init__(new, array)``, whose copy on the default device a GPU may refuse."""
    if array.dtype != mx.float64:
        mx.array.__init__(new, array)
    elif not in_transform():
        mx.array.__init__(new, np.asarray(array), mx.float64)
    else:
        mx.array.__init__(new, np.zeros(array.shape), mx.float64)
        # Assigning to the whole records no operation, and keeps the derivative.
        new[:] = array


IS_OLDER_MLX = mx.__version__.split(".")[:3] in (["0", "32", "3"], ["0", "32", "4"])  # type: ignore[attr-defined]
"""Whether this is one of the releases that differ from later ones in two ways.

They compute float64 ``sin``, ``cos`` and ``exp``, but not ``tan``, to float32's accuracy. And their
``mx.jvp`` and ``mx.vmap`` also transform the operations inside a custom function.
"""

SMALLEST_DEVICE_INPUT = 8
"""``mx.fast.metal_kernel`` puts an input of fewer elements in Metal's constant address space."""

LONGEST_SINGLE_SORT = 2048
"""On a GPU, ``mx.argsort`` takes one dispatch for any number of rows of this many 32-bit keys."""


FUSED_HEAD_WIDTHS = (64, 72, 80, 96, 128)
"""``mx.fast.scaled_dot_product_attention`` has a GPU kernel for these, which stores no scores."""


def sum_in_fixed_order(partials: mx.array) -> mx.array:
    """The sum over the first axis, with the same bits on every run: MLX uses no atomics for it."""
    return partials.sum(axis=0)


def gelu_form(module: mlx.nn.GELU) -> str:
    """The ``approx`` argument that the module was made with."""
    return module._approx


def leaky_slope(module: mlx.nn.LeakyReLU) -> float:
    """The ``negative_slope`` argument that the module was made with."""
    return module._negative_slope


def dropout_rate(module: mlx.nn.Dropout) -> float:
    """The ``p`` argument that the module was made with."""
    return 1 - module._p_1


def set_training(module: mlx.nn.Module, mode: bool) -> None:
    """Set the mode of this module, and not that of its children as ``train`` does."""
    module._training = mode


def shallow_copy(module: Any) -> Any:
    """A module with the same arrays and children, which can be frozen apart from the original."""
    copied = copy.copy(module)
    copied._no_grad = set(module._no_grad)
    return copied


class PartlyFrozen:
    """Keeps some arrays of an ``mlx.nn.Module`` frozen. List it before that base.

    Overriding ``unfreeze`` would not do: a parent's clears each child's set of keys directly.
    """

    def always_frozen(self) -> Iterable[str]:
        """The names of the arrays that stay frozen when the module is unfrozen."""
        return ()

    @property
    def _no_grad(self) -> set[str]:
        keys = vars(self)["_no_grad"]
        keys.update(self.always_frozen())
        return keys

    @_no_grad.setter
    def _no_grad(self, keys: set[str]) -> None:
        vars(self)["_no_grad"] = keys


class Described:
    """Makes ``repr`` of an ``mlx.nn.Module`` show `extra_repr`. List it before that base."""

    def extra_repr(self) -> str:
        """The settings that ``repr`` shows."""
        return ""

    def _extra_repr(self) -> str:
        return self.extra_repr()


_compile_lock = threading.RLock()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turn ``mx.compile`` off for a while. MLX has no getter, so a probe counts its own traces.

    The switch belongs to the process, so threads take turns, or one would end another's block.
    """
    traces: list[None] = []

    @mx.compile
    def probe(x: mx.array) -> mx.array:
        traces.append(None)
        return x

    with _compile_lock:
        probe(probe(mx.array(0)))
        mx.disable_compile()
        try:
            yield
        finally:
            if len(traces) == 1:
                mx.enable_compile()


@dataclass(eq=False)
class GraphNode:
    """One array of MLX's lazy graph: the result of the primitive ``name``, or else a leaf.

    A leaf has an ``array``, and a ``label`` if it was watched. ``labels`` holds those of all the
    watched leaves that the node depends on, in order.
    """

    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype
    inputs: Sequence["GraphNode"] = ()
    arguments: dict[str | int, Any] = field(default_factory=dict)
    array: mx.array | None = None
    label: Any = None
    labels: dict[Any, None] = field(default_factory=dict)


# MLX lists a primitive's arguments by position. Those without a name here keep their number.
_ARGUMENT_NAMES = {
    "AddMM": {0: "alpha", 1: "beta"},
    "Concatenate": {0: "axis"},
    "Gather": {0: "axes"},
    "QuantizedMatmul": {0: "group_size", 1: "bits", 3: "transpose"},
    "Slice": {0: "start", 1: "stop", 2: "strides"},
    "Sqrt": {0: "reciprocal"},
    "Transpose": {0: "axes"},
}


def graph_of(array: mx.array, watched: Sequence[tuple[Any, mx.array]]) -> GraphNode:
    """The operations that lead to ``array``, less copies. ``watched`` labels evaluated arrays.

    A compiled function hides its operations, so build ``array`` inside `uncompiled`.
    """
    records: list[dict[str, Any]] = []
    try:
        mx.export_function(records.append, lambda: [array, *(each for _, each in watched)])
    except (ValueError, RuntimeError) as error:
        primitive = re.search(r"primitive (\w+)", str(error))
        return _opaque_node(primitive[1] if primitive else str(error), array, watched)
    sections = {record["type"]: record for record in records}
    root, *watched_names = (name for name, *_ in sections["outputs"]["outputs"])
    labels = {name: label for name, (label, _) in zip(watched_names, watched, strict=True)}
    leaves = dict(sections["constants"]["constants"])
    nodes: dict[str, GraphNode] = {}

    def node(name: str) -> GraphNode:
        if name not in nodes:
            leaf, label = leaves[name], labels.get(name)
            depends = {} if label is None else {label: None}
            nodes[name] = GraphNode("", leaf.shape, leaf.dtype, (), {}, leaf, label, depends)
        return nodes[name]

    for record in (record for record in records if record["type"] == "primitive"):
        kind, inputs = record["name"], [node(name) for name, *_ in record["inputs"]]
        names = _ARGUMENT_NAMES.get(kind, {})
        arguments = {names.get(i, i): value for i, value in enumerate(record["arguments"])}
        depends = {label: None for each in inputs for label in each.labels}
        for name, shape, dtype in record["outputs"]:
            is_copy = kind in ("AsType", "Copy", "StopGradient") and inputs[0].dtype == dtype
            result = GraphNode(kind, shape, dtype, inputs, arguments, labels=depends)
            nodes[name] = inputs[0] if is_copy else result
    return node(root)


def _opaque_node(name: str, array: mx.array, watched: Sequence[tuple[Any, mx.array]]) -> GraphNode:
    """A graph that MLX cannot list, as one node. Its drawing still shows what it depends on."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, array, **{f"leaf{i}": each for i, (_, each) in enumerate(watched)})
    used = re.findall(r'"leaf(\d+)" ->', drawing.getvalue())
    labels = {watched[int(i)][0]: None for i in used}
    return GraphNode(name, array.shape, array.dtype, labels=labels)


def mixed(mixin: type, array_type: type) -> Any:
    """A base class that has both of these, of which the second derives from ``mx.array``.

    MLX 0.32.3 refuses to create such a class with two bases, but lets it gain one afterwards.
    """
    joined = type(array_type)(mixin.__name__ + array_type.__name__, (array_type,), {})
    joined.__bases__ = (mixin, array_type)
    return joined


class CallableArray(mx.array):
    """An array that returns itself when called, as an ``__mlx_array__`` attribute must.

    MLX takes any object with that attribute in place of an array. Its operators and unary
    functions call the attribute, and its binary functions use it as it is.
    """

    def __call__(self) -> mx.array:
        return self


class HollowArray(mx.array):
    """A base for objects that are arrays to Python, and that no MLX function can read.

    MLX's operators raise on a type that they do not know, so ``array - x`` reaches ``x.__rsub__``
    only if ``x`` is of a subclass, which Python asks first. Its ``__init__`` must not call that of
    ``mx.array``. MLX then finds no numbers, warns, tries ``x.__dlpack__``, and raises.
    """

    def __init_subclass__(cls) -> None:
        # MLX's buffer protocol would abort the process, and Python 3.11 cannot override it. So
        # clear tp_as_buffer of the new class, which follows 18 fields of its PyTypeObject.
        address = id(cls) + object.__basicsize__ + 18 * ctypes.sizeof(ctypes.c_void_p)
        ctypes.c_void_p.from_address(address).value = None

    # It is copied and formatted as a plain object is.
    __copy__: Any = None
    __deepcopy__: Any = None
    __format__ = object.__format__
