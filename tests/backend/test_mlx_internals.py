"""One test for each thing that `mlx_internals` assumes of MLX."""

import contextlib
import subprocess
import sys
import threading

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from metal.emulator.trace import kernel_text
from mlx_lattice.backend import mlx_internals as internals

TRANSFORMS = {
    "grad": lambda f: mx.grad(f),
    "vmap": lambda f: mx.vmap(f),
    "compile": lambda f: mx.compile(f),
    "checkpoint": lambda f: mx.grad(mx.checkpoint(f)),
}


def seen_under(name, look):
    seen = []
    TRANSFORMS[name](lambda x: seen.append(look(x)) or x.sum())(mx.ones((2, 2)))
    return seen[0]


class Pair(tuple):
    _fields = ("constant", "array")

    def __new__(cls, constant, array):
        return super().__new__(cls, (constant, array))


@pytest.mark.parametrize("transform", [mx.compile, mx.checkpoint])
def test_transforms_carry_a_constant_and_rebuild_a_tuple_by_its_fields(transform):
    constant = internals.Constant(7)
    result = transform(lambda pair: Pair(pair[0], pair[1] + 1))(Pair(constant, mx.array(1)))
    assert type(result) is Pair and result[0] is constant and result[1].item() == 2


def test_compile_traces_again_for_a_constant_of_another_value():
    traces = []
    function = mx.compile(lambda constant, x: traces.append(constant) or x + 1)
    for value in (1, 1, 2):
        function(internals.Constant(value), mx.array(0))
    assert traces == [1, 2]


def test_a_write_makes_a_new_node_and_spares_a_snapshot():
    array = mx.arange(3)
    before = internals.snapshot(array)
    assert internals.node_of(before) == internals.node_of(array)
    array[0] = 9
    assert before.tolist() == [0, 1, 2] and internals.node_of(before) != internals.node_of(array)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_noticed(name):
    assert seen_under(name, lambda _: internals.in_transform()) and not internals.in_transform()


@pytest.mark.parametrize("name", ["grad", "vmap", "compile"])
def test_only_the_arguments_of_grad_are_differentiated(name):
    assert seen_under(name, lambda x: internals.is_differentiated(x.T)) == (name == "grad")
    assert not seen_under(name, lambda x: internals.is_differentiated(x + x))


@pytest.mark.parametrize("name", ["grad", "vmap", "compile"])
def test_an_exception_tells_that_an_array_is_traced(name):
    assert seen_under(name, lambda x: internals.settle(x + 1)) == (name == "grad")
    assert seen_under(name, lambda _: internals.settle(mx.arange(2) + 1))


@pytest.mark.parametrize("is_settled", [True, False])
@pytest.mark.parametrize("make", [mx.ones, lambda _: mx.array([1.0])], ids=["lazy", "evaluated"])
def test_an_inner_gradient_unmarks_arrays_and_settling_does_not_cut_them_off(make, is_settled):
    def loss(x):
        doubled = 2 * x
        internals.settle(x > 0)
        mx.grad(lambda y: (y * doubled).sum())(mx.ones(1))
        assert internals.follows_argument(doubled)
        (internals.settle if is_settled else mx.eval)(doubled > 0)
        return doubled.sum()

    assert mx.grad(loss)(make(1)).item() == (2 if is_settled else 0)


def test_a_traced_array_is_known_after_an_inner_gradient():
    def look(x):
        mx.grad(lambda y: (y * x).sum())(mx.ones(1))
        return internals.settle(x > 0)

    assert not seen_under("compile", look)


def test_one_thread_does_not_end_the_uncompiled_block_of_another():
    entered, has_left, traces = threading.Event(), threading.Event(), []
    function = mx.compile(lambda x: traces.append(x) or x)

    def other():
        with internals.uncompiled():
            entered.set()
            has_left.wait()
            function(function(mx.array(0)))

    with internals.uncompiled():
        thread = threading.Thread(target=other)
        thread.start()
        entered.wait(0.2)
    has_left.set()
    thread.join()
    assert len(traces) == 2


def test_an_exception_tells_that_a_traced_array_has_escaped():
    with pytest.raises(ValueError, match="have left the compiled function"):
        internals.settle(seen_under("compile", lambda x: x + 1))


def test_streams_are_numbered_from_zero_and_importing_makes_none():
    program = (
        "import mlx.core as mx; from mlx_lattice.backend.mlx_internals import stream_number;"
        "print([stream_number(mx.new_stream(mx.cpu)) for _ in range(2)])"
    )
    found = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert found == "[0, 1]\n" or mx.metal.is_available()


def test_a_small_input_of_a_shader_lies_in_the_constant_address_space():
    kernel = mx.fast.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    one_thread = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "template": []}
    output = {"output_shapes": [(1,)], "output_dtypes": [mx.float32]}
    for spare, space in ((-1, "constant"), (0, "device")):
        inputs = [mx.ones(internals.SMALLEST_DEVICE_INPUT + spare)]
        text = kernel_text(kernel, {"inputs": inputs, **one_thread, **output}).source
        assert f"const {space} float* x" in text


def test_a_sum_over_the_first_axis_has_the_same_bits_on_every_run(sample):
    partials = sample.floats(4096, 2, 40) * 10.0 ** sample.ints(-4, 4, 4096, 1, 1)
    assert len({bytes(internals.sum_in_fixed_order(partials)) for _ in range(20)}) == 1


def test_modules_keep_their_arguments_in_private_attributes():
    assert internals.gelu_form(mlx.nn.GELU("fast")) == "fast"
    assert internals.leaky_slope(mlx.nn.LeakyReLU(0.25)) == 0.25
    assert internals.dropout_rate(mlx.nn.Dropout(0.25)) == 0.25


def test_a_module_keeps_its_own_mode():
    parent = mlx.nn.Sequential(mlx.nn.Dropout())
    internals.set_training(parent, False)
    assert not parent.training and parent.layers[0].training


def test_a_module_keeps_its_frozen_keys_in_one_set():
    original = mlx.nn.Linear(1, 1)
    copied = internals.shallow_copy(original)
    copied.freeze()
    assert not copied.trainable_parameters() and len(original.trainable_parameters()) == 2


def test_a_module_is_shown_by_a_private_method():
    class Shown(internals.Described, mlx.nn.Module):
        def extra_repr(self):
            return "size=3"

    assert repr(Shown()) == "Shown(size=3)"


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_probe_tells_whether_compiling_is_on(was_enabled):
    def is_compiling():
        traces = []
        function = mx.compile(lambda x: traces.append(None) or x)
        function(function(mx.array(0)))
        return len(traces) == 1

    with contextlib.nullcontext() if was_enabled else internals.uncompiled():
        with internals.uncompiled():
            assert not is_compiling()
        assert is_compiling() == was_enabled


def graph_after(function):
    x = mx.ones((2, 32))
    mx.eval(x)
    return internals.graph_of(function(x), [("x", x), ("unused", mx.array(1))])


PRIMITIVES = {
    "Add": (lambda x: x + x, {}),
    "AddMM": (lambda x: mx.addmm(x[:, :2], x, x.T, 2, 3), {"alpha": 2, "beta": 3}),
    "AsType": (lambda x: x.astype(mx.float16), {}),
    "Broadcast": (lambda x: mx.broadcast_to(x, (3, 2, 32)), {}),
    "Concatenate": (lambda x: mx.concatenate([x, x], axis=-1), {"axis": 1}),
    "Divide": (lambda x: x / x, {}),
    "Exp": (mx.exp, {}),
    "ExpandDims": (lambda x: mx.expand_dims(x, 0), {}),
    "Full": (lambda x: mx.full((2, 32), x), {}),
    "Matmul": (lambda x: x @ x.T, {}),
    "Maximum": (lambda x: mx.maximum(x, x), {}),
    "Minimum": (lambda x: mx.minimum(x, x), {}),
    "Multiply": (lambda x: x * x, {}),
    "Negative": (lambda x: -x, {}),
    "QuantizedMatmul": (
        lambda x: mlx.nn.QuantizedLinear(32, 1, bias=False, group_size=32, bits=8)(x),
        {"group_size": 32, "bits": 8, "transpose": True},
    ),
    "Reshape": (lambda x: x.reshape(4, 16), {}),
    "Round": (mx.round, {}),
    "Sigmoid": (mx.sigmoid, {}),
    "Slice": (lambda x: x[:, 3:9:2], {"start": (0, 3), "stop": (2, 9), "strides": (1, 2)}),
    "Softmax": (lambda x: mx.softmax(x, axis=-1), {}),
    "Sqrt": (mx.rsqrt, {"reciprocal": True}),
    "Square": (mx.square, {}),
    "Subtract": (lambda x: x - x, {}),
    "Transpose": (lambda x: x.T, {"axes": [1, 0]}),
}


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_graph_lists_a_primitive_with_its_arguments(name):
    function, arguments = PRIMITIVES[name]
    node = graph_after(function)
    assert node.name == name and list(node.labels) == ["x"] and node.inputs
    assert {key: value for key, value in node.arguments.items() if type(key) is str} == arguments


def test_taking_rows_is_a_gather_and_a_squeeze():
    node = graph_after(lambda x: x[mx.array([1, 0, 1])])
    (gather,) = node.inputs
    assert (node.name, node.shape, gather.name) == ("Squeeze", (3, 32), "Gather")
    assert gather.arguments["axes"] == [0] and gather.inputs[1].array.tolist() == [1, 0, 1]


def test_evaluated_arrays_are_the_leaves_of_the_graph_and_copies_are_passed_over():
    assert graph_after(lambda x: mx.stop_gradient(mx.array(x))).label == "x"
    evaluated = graph_after(lambda x: (y := x + x, mx.eval(y))[0])
    assert not evaluated.labels and evaluated.array.sum().item() == 128


def test_an_exception_names_a_primitive_that_cannot_be_listed_and_a_drawing_its_leaves():
    node = graph_after(lambda x: ~x.astype(mx.int32) + 1)
    assert (node.name, node.inputs, list(node.labels)) == ("BitwiseInvert", (), ["x"])


def test_mlx_takes_an_object_whose_mlx_array_attribute_is_a_callable_array():
    class Wrapper:
        __mlx_array__ = internals.CallableArray(mx.array([-2.0]))

    x = Wrapper()
    assert [mx.abs(x).item(), mx.minimum(x, 0).item(), (mx.ones(1) - x).item()] == [2, -2, 3]


def test_float64_sines_are_rough_in_the_listed_releases_and_tangents_never():
    angles = np.linspace(-3, 3, 32)

    def error(name):
        found = getattr(mx, name)(mx.array(angles, mx.float64), stream=mx.cpu)
        return np.abs(np.array(found) / getattr(np, name)(angles) - 1).max()

    assert (error("sin") > 1e-14) == (error("cos") > 1e-14) == internals.IS_OLDER_MLX
    assert error("tan") < 1e-14


def test_a_subclass_of_array_can_gain_a_second_base():
    class Sized:
        size = "mine"

    class Both(internals.mixed(Sized, mx.array)):
        pass

    both = Both([1, 2])
    assert (both.size, (both + 1).tolist()) == ("mine", [2, 3]) and isinstance(both, Sized)


class Hollow(internals.HollowArray):
    def __init__(self):
        pass

    def __rsub__(self, other):
        return "reflected"


def test_a_hollow_array_is_asked_first_and_has_no_buffer():
    assert mx.ones(1) - Hollow() == "reflected"
    with pytest.raises(TypeError):
        memoryview(Hollow())
    assert memoryview(mx.ones(1)).tolist() == [1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_mlx_function_makes_an_array_of_a_hollow_one():
    x, ones = Hollow(), mx.ones((2, 2))
    functions = [f for module in (mx, mx.linalg, mx.fft) for f in vars(module).values()]
    functions = [f for f in functions if type(f) is type(mx.sin) and "-> array" in f.__doc__]
    accepted = set()
    for function in functions:
        for arguments in [(x,), ([x],), (x, ones), (ones, x), (x, 1), (ones, ones, x)]:
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                if isinstance(function(*arguments), mx.array):
                    accepted.add(function.__name__)
    assert len(functions) > 150 and not accepted


@pytest.mark.parametrize("name", TRANSFORMS)
def test_what_follows_an_argument_is_marked(name):
    assert seen_under(name, lambda x: internals.follows_argument(x + 1))
    assert not seen_under(name, lambda _: internals.follows_argument(mx.ones(2) + 1))


@pytest.mark.parametrize("has_extension", [True, False])
def test_a_gradient_rule_is_noticed(monkeypatch, has_extension):
    if not has_extension:
        monkeypatch.setattr(internals, "_graph_probe", lambda: None)
    seen = []
    mx.grad(mx.checkpoint(lambda x: seen.append(internals.in_gradient_rule()) or x * x))(
        mx.array(1.0)
    )
    assert seen == [False, True]


@pytest.mark.parametrize("argument", [mx.array([1.0]), mx.ones(1) + 1], ids=["evaluated", "lazy"])
def test_the_paths_to_an_argument_of_grad_can_be_followed(argument):
    def look(x):
        y, has = x + 1, internals.has_captured_argument
        assert has(x * y, [y]) and not has(y * y, [y]) and not has(mx.stop_gradient(x) * y, [y])
        return y.sum()

    assert mx.grad(look)(argument).item() == 1


def test_the_random_state_can_be_written_to():
    key = internals.random_key()
    first = mx.random.uniform().item()
    internals.set_random_key(key)
    assert mx.random.uniform().item() == first != mx.random.uniform().item()


def test_a_parent_asks_the_childs_set_of_frozen_keys():
    class Pinned(internals.PartlyFrozen, mlx.nn.Linear):
        def always_frozen(self):
            return ("weight",)

    parent = mlx.nn.Sequential(Pinned(1, 1)).freeze()
    parent.unfreeze()
    assert parent.trainable_parameters()["layers"][0].keys() == {"bias"}


def test_a_kernels_exception_comes_out_of_eval_and_spares_the_stream():
    checked = mx.compile(lambda x: internals.guarded(x, x < 0, "x is negative."))
    with pytest.raises(RuntimeError, match="x is negative"):
        mx.eval(checked(mx.array(-1)))
    assert checked(mx.array(2)).item() == 2


def test_a_failed_check_stops_the_streams_that_read_it_and_leaves_no_error_behind():
    checked = mx.compile(lambda x: internals.guarded(x, x < 0, "x is negative."))
    other = mx.new_stream(mx.default_device())
    result = mx.abs(checked(mx.negative(mx.array(1), stream=other)), stream=other)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="x is negative"):
            mx.eval(result)
        for stream in (mx.cpu, mx.default_device(), other):
            mx.synchronize(stream)


def test_reading_a_traced_array_evaluates_what_it_came_from():
    for reads in (False, True):
        x = mx.ones(1) + 1
        mx.grad(lambda y, reads=reads: y.sum() * (y.item() if reads else 1))(x)
        assert internals.is_pending(x) != reads


@pytest.mark.skipif(not mx.metal.is_available(), reason="needs an Apple GPU")
@pytest.mark.parametrize("width", internals.FUSED_HEAD_WIDTHS)
def test_attention_is_fused_at_these_head_widths(width):
    ones = mx.ones((1, 1, 32, width))
    options = {"scale": 1.0, "force_fused": True, "stream": mx.gpu}
    assert mx.allclose(mx.fast.scaled_dot_product_attention(ones, ones, ones, **options), ones)


def test_a_rule_is_handed_the_lazy_sum_of_its_readers_gradients():
    seen = []

    @mx.custom_function
    def identity(x):
        return x + 0

    @identity.vjp
    def _(primal, cotangent, output):
        seen.extend(internals.terms_of_sum(cotangent))
        return cotangent

    def two_readers(x):
        y = identity(x)
        return 2 * y + 3 * y

    mx.grad(two_readers)(mx.array(1.0))
    assert sorted(term.item() for term in seen) == [2, 3]
    total = mx.ones((2, 3)) + mx.array(1, mx.float16)
    assert {(t.shape, t.dtype) for t in internals.terms_of_sum(total)} == {((2, 3), mx.float32)}
    mx.eval(total)
    assert not internals.terms_of_sum(total) and not internals.terms_of_sum(total * 2)


@pytest.mark.skipif(mx.is_available(mx.Device(mx.gpu)), reason="a GPU cannot read borrowed memory")
def test_an_offset_leads_to_borrowed_memory_which_is_never_donated():
    values = np.arange(6, dtype=np.float32)
    doubled = 2 * internals.borrow(values.ctypes.data, (2, 3), mx.float32, values)
    values[0] = 9
    assert (doubled.T.tolist(), values[1]) == ([[18, 6], [2, 8], [4, 10]], 1)


def test_each_row_of_the_longest_single_sort_is_sorted_alone_and_stably():
    shape = (3, internals.LONGEST_SINGLE_SORT)
    keys = mx.random.randint(0, 4, shape, mx.uint32, key=mx.random.key(0))
    for row, order in zip(keys.tolist(), mx.argsort(keys, axis=1).tolist(), strict=True):
        assert order == sorted(range(len(row)), key=row.__getitem__)
