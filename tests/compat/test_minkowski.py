import gc
import weakref

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
import mlx_lattice.compat.minkowski as ME
import mlx_lattice.compat.minkowski.MinkowskiFunctional as MF
from mlx_lattice.compat.minkowski.modules.senet_block import SEBasicBlock, SEBottleneck
from mlx_lattice.core.tensor import layout_of
from tests.compat.helpers import assert_close, assert_same_rows, by_coordinate, cloud

Mode = ME.SparseTensorQuantizationMode


def line(values, batch=0, **options):
    """A 1-D tensor from ``{position: feature}``."""
    coords = np.array([[batch, position] for position in values])
    return ME.SparseTensor(np.array([[float(v)] for v in values.values()]), coords, **options)


def read(x):
    return {row[1]: value for row, (value,) in zip(x.C.tolist(), x.F.tolist(), strict=True)}


def tensor(channels=3, **options):
    coords, feats = cloud(channels, **options)
    return ME.SparseTensor(feats, coords)


class TestFaultsOfThePeer:
    def test_product_and_quotient_read_absent_values_as_zero(self):
        a = line({0: 2, 1: 3})
        b = line({1: 4, 2: 5}, coordinate_manager=a.coordinate_manager)
        assert read(a * b) == {0: 0, 1: 12, 2: 0}
        assert read(a / b) == {0: np.inf, 1: 0.75, 2: 0}

    @pytest.mark.parametrize(
        ("name", "wanted"), [("Sum", [3, -12]), ("Avg", [1.5, -6]), ("Max", [2, -4])]
    )
    def test_global_pooling_pairs_rows_with_their_batch(self, name, wanted):
        x = ME.SparseTensor([[-4.0], [1], [-8], [2]], [[5, 0], [2, 0], [5, 1], [2, 1]])
        pooled = getattr(ME, f"MinkowskiGlobal{name}Pooling")()(x)
        assert (pooled.C.tolist(), pooled.F[:, 0].tolist()) == ([[2, 0], [5, 0]], wanted)
        spread = ME.MinkowskiBroadcast()(x, pooled).F[:, 0].tolist()
        assert spread == [wanted[1], wanted[0]] * 2

    def test_global_max_gradient_of_one_item(self):
        def total(feats):
            return ME.MinkowskiGlobalMaxPooling()(ME.SparseTensor(feats, [[0, 0], [0, 1]])).F.sum()

        assert mx.grad(total)(mx.array([[1.0, 5], [2, 3]])).tolist() == [[0, 1], [1, 0]]

    def test_ignore_label_goes_to_the_voxel_that_disagrees(self):
        points, labels = np.array([[0.1], [0.2], [1.1], [2.1], [1.2]]), np.uint8([1, 1, 2, 3, 4])
        voxels, merged = ME.utils.sparse_quantize(points, labels=labels)
        assert (voxels.tolist(), merged.tolist()) == ([[0], [1], [2]], [1, -100, 3])

    def test_max_quantisation_keeps_negative_maxima(self):
        rows = ([[-3.0], [-1], [-2]], [[0, 0.5], [0, 0.25], [0, 1]])
        assert read(ME.SparseTensor(*rows, quantization_mode=Mode.MAX_POOL)) == {0: -1, 1: -2}
        assert read(ME.TensorField(*rows, quantization_mode=Mode.MAX_POOL).sparse()) == {
            0: -1,
            1: -2,
        }

    def test_slice_of_a_pooled_map(self):
        field = ME.TensorField([[1.0], [2], [4], [8]], [[0, 3.5], [0, -0.5], [0, 2.1], [0, 0.5]])
        pooled = ME.MinkowskiSumPooling(2, 2, dimension=1)(field.sparse())
        assert pooled.slice(field).F[:, 0].tolist() == [5, 2, 5, 8]
        rows = field.inverse_mapping(pooled.coordinate_map_key)
        assert pooled.C[rows][:, 1].tolist() == [2, -2, 2, 0]

    @pytest.mark.parametrize("stride", [1, 2])
    def test_convolution_onto_an_array_has_a_stride(self, stride):
        conv = ME.MinkowskiConvolution(1, 1, 3, stride, dimension=1)
        conv.kernel = mx.array([1.0, 10, 100]).reshape(3, 1, 1)
        y = conv(line({1: 1, 2: 2}), np.array([[0, 2], [0, 0]]))
        assert (y.tensor_stride, read(y)) == ([stride], {2: 21, 0: 100})

    def test_large_coordinates_round_down(self):
        x = line({2**25 + 3: 1})
        assert read(ME.MinkowskiSumPooling(2, 2, dimension=1)(x)) == {2**25 + 2: 1}
        assert x.slice(x).F.tolist() == [[1]]


def test_floats_are_floored_in_their_own_precision():
    x = ME.SparseTensor(np.ones((2, 1)), np.array([[0, -0.25], [0, 2**24 + 1.5]]))
    assert x.C.tolist() == [[0, -1], [0, 2**24 + 1]]
    assert (x.dtype, x.C.dtype, len(x), x.D, x.size(1)) == (mx.float32, mx.int32, 2, 1, 1)


def test_slice_restores_the_duplicates_of_a_sparse_tensor():
    coords = [[0, 4], [0, 1], [0, 4], [1, 4]]
    x = ME.SparseTensor([[1.0], [2], [3], [4]], coords, quantization_mode=Mode.UNWEIGHTED_AVERAGE)
    field = MF.relu(x * 10).slice(x)
    assert (field.F[:, 0].tolist(), field.C.tolist()) == ([20, 20, 20, 40], coords)
    assert (x.unique_index.tolist(), x.inverse_mapping.tolist()) == ([0, 1, 3], [0, 1, 0, 2])
    assert (x + 1).cat_slice(x).F.tolist() == [[3, 2], [3, 2], [3, 2], [5, 4]]


@pytest.mark.parametrize(
    ("build", "fragment"),
    [
        (lambda: line({1: 1}, tensor_stride=2), "multiple of tensor_stride"),
        (lambda: line({np.nan: 1}), "finite"),
        (lambda: line({2**31: 1}), "int32"),
        (lambda: line({0.25: 1, 0.5: 2}, quantization_mode=Mode.NO_QUANTIZATION), "duplicates"),
        (lambda: line({0: 1}, quantization_mode="sum"), "quantization_mode"),
        (lambda: ME.SparseTensor(np.ones((2, 1))), "coordinates"),
        (lambda: ME.SparseTensor(np.ones((2, 1)), [[0, 0]]), "row count"),
        (lambda: ME.MinkowskiConvolution(1, 1, 3), "dimension"),
        (lambda: ME.MinkowskiConvolution(1, 1, dimension=3), "kernel_size"),
        (lambda: ME.MinkowskiConvolution(1, 1, 3, dimension=3)(line({0: 1})), "dimension=3"),
        (lambda: ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1)(line({0: 1})), "divide"),
        (lambda: line({-1: 1}).dense(), "min_coordinate"),
        (lambda: line({0: 1}) + line({0: 1}, tensor_stride=2), "same stride"),
        (lambda: ME.utils.sparse_collate([np.ones((2, 3))], [np.ones((3, 1))]), "row counts"),
    ],
)
def test_bad_input_is_named(build, fragment):
    with pytest.raises(ValueError, match=fragment):
        build()


def test_one_key_is_needed_in_place_and_for_cat_sum_and_mean():
    a = line({0: 2, 1: 4})
    other = line({0: 1, 1: 1}, coordinate_manager=a.coordinate_manager)
    for action in (a.__iadd__, a.__isub__, a.__imul__, a.__itruediv__):
        with pytest.raises(ValueError, match="same coordinate_map_key"):
            action(other)
    for function in (ME.cat, ME.sum, ME.mean, ME.var):
        with pytest.raises(AssertionError, match="same coordinate_map_key"):
            function(a, other)
    key = ME.CoordinateMapKey([1], "")
    b = ME.SparseTensor(
        [[4.0], [8]], coordinate_map_key=key, coordinate_manager=a.coordinate_manager
    )
    assert [read(f(a, b))[1] for f in (ME.sum, ME.mean, ME.var)] == [12, 6, 4]
    assert ME.cat([a, b, a]).F.tolist() == [[2, 4, 2], [4, 8, 4]]
    alias = a
    a += b
    a /= b
    assert read(alias) == {0: 1.5, 1: 1.5}


def test_layers_that_reach_one_stride_share_its_key():
    x = tensor()
    half = ME.MinkowskiMaxPooling(2, 2, dimension=3)
    direct = ME.MinkowskiConvolution(3, 3, 3, 4, dimension=3)(x)
    assert ME.cat(half(half(x)), direct).coordinate_map_key.get_key() == ([4, 4, 4], "")
    up = ME.MinkowskiConvolutionTranspose(3, 3, 2, 2, dimension=3)
    assert up(direct).coordinate_map_key == half(x).coordinate_map_key
    same = ME.MinkowskiAvgPooling(3, dimension=3)(ME.MinkowskiConvolution(3, 3, 2, dimension=3)(x))
    assert same.coordinate_map_key == x.coordinate_map_key


def test_each_tensor_of_a_shared_manager_returns_to_its_own_rows():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        first, manager = line({0: 1}), ME.global_coordinate_manager()
        coarse = ME.MinkowskiSumPooling(2, 2, dimension=1)(line({5: 1, 6: 2}))
    finally:
        ME.set_sparse_tensor_operation_mode(
            ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
        )
        ME.clear_global_coordinate_manager()
    assert first.coordinate_manager is coarse.coordinate_manager is manager
    assert read(ME.MinkowskiPoolingTranspose(2, 2, dimension=1)(coarse)) == {5: 1, 6: 2}


def test_expanding_an_even_kernel_adds_the_offsets():
    conv = ME.MinkowskiConvolution(1, 1, 2, expand_coordinates=True, dimension=1)
    conv.kernel = mx.array([1.0, 10]).reshape(2, 1, 1)
    assert read(conv(line({0: 1, 1: 2}))) == {0: 21, 1: 2, 2: 0}


def test_maps_of_dropped_results_are_freed_without_the_collector():
    a = line({0: 1, 1: 2})
    b = line({1: 1, 7: 2}, coordinate_manager=a.coordinate_manager)
    gc.disable()
    try:
        for _ in range(20):
            ME.MinkowskiSumPooling(2, 2, dimension=1)(ME.MinkowskiPruning()(a + b, [True] * 3))
        assert len(a.coordinate_manager.get_coordinate_map_keys(1)) == 2
        geometry = weakref.ref(layout_of(a.native).geometry)
        a.slice(a)
        del a, b
        assert geometry() is None
    finally:
        gc.enable()


def test_decomposition_keeps_the_place_of_an_empty_item():
    x = ME.SparseTensor([[1.0], [2], [3]], [[2, 4], [0, 2], [2, 0]], tensor_stride=2)
    assert [part.tolist() for part in x.decomposed_coordinates] == [[[2]], [], [[4], [0]]]
    assert [part.tolist() for part in x.decomposed_features] == [[[2]], [], [[1], [3]]]
    assert (x.coordinates_at(2).tolist(), x.features_at(7).shape) == ([[4], [0]], (0, 1))
    assert x.features_at_coordinates([[2, 3.0]]).tolist() == [[0.5]]


@pytest.mark.parametrize(("mode", "wanted"), [(Mode.UNWEIGHTED_SUM, 3), (Mode.RANDOM_SUBSAMPLE, 1)])
def test_a_field_fills_a_given_map(mode, wanted):
    x = line({6: 0, 0: 0}, tensor_stride=2)
    points = [[0, 1.5], [0, 3.0], [0, 0.25]]
    field = ME.TensorField([[1.0], [4], [2]], points, coordinate_manager=x.coordinate_manager)
    y = field.sparse(coordinate_map_key=x.coordinate_map_key, quantization_mode=mode)
    assert (read(y), y.coordinate_map_key) == ({6: 0, 0: wanted}, x.coordinate_map_key)
    assert field.inverse_mapping(x.coordinate_map_key).tolist() == [1, -1, 1]


def test_dense_round_trip_and_options():
    x = ME.SparseTensor([[1.0, 2], [3, 4]], [[0, 2, 4], [1, 4, 2]], tensor_stride=2)
    array, lowest, stride = x.dense()
    assert (array.shape, lowest.tolist(), stride.tolist()) == ((2, 2, 3, 3), [[2, 2]], [2, 2])
    assert x.dense((3, 9, 4, 4), min_coordinate=0)[0].shape == (3, 2, 4, 4)
    back = ME.to_sparse(x.dense(contract_stride=False)[0].transpose(0, 2, 3, 1), format="BXXC")
    assert (back.C.tolist(), back.F.tolist()) == (x.C.tolist(), x.F.tolist())
    assert_close(ME.MinkowskiToDenseTensor()(ME.MinkowskiToSparseTensor()(array)), array)


def test_casts():
    x = line({0: 1})
    assert (x.to(mx.float16).dtype, x.to("cuda").dtype) == (mx.float16, mx.float32)
    with mx.stream(mx.cpu):
        y = ME.MinkowskiConvolution(1, 2, 3, dimension=1).double()(x.double())
        assert (y.F.dtype, x.float().dtype) == (mx.float64, mx.float32)
        mx.eval(y)


def test_kernel_map_lists_the_links_of_each_weight_row():
    x = tensor(ndim=2)
    conv = ME.MinkowskiConvolution(3, 2, 3, 2, dimension=2)
    y, manager = conv(x), x.coordinate_manager
    total = np.zeros(y.shape)
    for tap, rows in manager.kernel_map(x.coordinate_map_key, y.coordinate_map_key, 2, 3).items():
        reads, writes = np.asarray(rows)
        total[writes] += np.asarray(x.F)[reads] @ np.asarray(conv.kernel[tap])
    assert_close(y.F, total)
    fine, coarse = manager.stride_map(x.coordinate_map_key, y.coordinate_map_key)
    assert (x.C[fine][:, 1:] // 2 * 2).tolist() == y.C[coarse][:, 1:].tolist()
    assert manager.number_of_unique_batch_indices() == 2


def test_union_map_and_interpolation_links():
    a = line({0: 1, 1: 2})
    b, key = line({5: 1, 1: 1}, coordinate_manager=a.coordinate_manager), ME.CoordinateMapKey(2)
    maps = a.coordinate_manager.union_map([a.coordinate_map_key, b.coordinate_map_key], key)
    assert [pair.tolist() for pair in maps] == [[[0, 1], [0, 1]], [[0, 1], [2, 1]]]
    assert a.coordinate_manager.size(key) == 3
    values, (rows, queries), weights = ME.MinkowskiInterpolation(True, True)(a, [[0, 9], [0, 0.25]])
    found = [each.tolist() for each in (values, rows, queries, weights)]
    assert found == [[[0], [1.25]], [0, 1], [1, 1], [0.75, 0.25]]


def test_mixed_axes_make_a_cube_with_arms():
    kinds = [ME.RegionType.HYPER_CUBE] * 3 + [ME.RegionType.HYPERCROSS]
    generator = ME.KernelGenerator(
        3, region_type=ME.RegionType.CUSTOM, axis_types=kinds, dimension=4
    )
    offsets = generator.region_offsets.tolist()
    assert (len(offsets), offsets[-2:]) == (29, [[0, 0, 0, -1], [0, 0, 0, 1]])


def test_collation():
    coords, feats = [np.array([[0.5, -0.5]]), mx.array([[1, 2], [3, 4]])], [[[1.0]], [[2.0], [3.0]]]
    batched = [[0, 0, -1], [1, 1, 2], [1, 3, 4]]
    assert ME.utils.sparse_collate(coordinates=coords, features=feats)[0].tolist() == batched
    assert ME.utils.batched_coordinates(coords, dtype=mx.float32)[0].tolist() == [0, 0.5, -0.5]
    samples = list(zip(coords, feats, [np.array([7]), np.array([8, 9])], strict=True))
    found = [part.tolist() for part in ME.utils.batch_sparse_collate(samples)]
    assert found == [batched, [[1], [2], [3]], [7, 8, 9]]
    with pytest.warns(UserWarning, match="1 of 2"):
        assert ME.utils.SparseCollation(limit_numpoints=2)(samples)[2].tolist() == [7]


def test_kaiming_normal_writes_in_place_with_the_kernels_fan():
    mx.random.seed(0)
    conv = ME.MinkowskiConvolution(8, 64, 3, dimension=3)
    ME.utils.kaiming_normal_(conv.kernel, mode="fan_out", nonlinearity="relu")
    assert conv.kernel.std().item() == pytest.approx((2 / (27 * 64)) ** 0.5, rel=0.03)


def test_a_point_network_with_fields_pooling_and_gates():
    coords, feats = cloud()
    field = ME.TensorField(feats, coords + np.array([0, 0.5, 0.25, 0.75]))
    lift = ME.Sequential(
        ME.MinkowskiSinusoidal(3, 16), ME.MinkowskiInstanceNorm(16), ME.MinkowskiPReLU()
    )
    x = lift(field).sparse()
    x = SEBottleneck(16, 4, reduction=4, D=3)(SEBasicBlock(16, 16, D=3)(x))
    points = ME.cat(x.slice(field), x.interpolate(field))
    pooled = ME.cat(ME.MinkowskiGlobalMaxPooling()(points), ME.MinkowskiGlobalAvgPooling()(x))
    assert_close(pooled.F[1, :32], np.asarray(points.F)[coords[:, 0] == 1].max(axis=0))
    head = ME.MinkowskiConvolution(48, 2, 1, bias=True, dimension=3)
    assert_close(head(pooled).F, pooled.F @ head.kernel + head.bias)
    assert ME.MinkowskiBatchNorm(48)(pooled).tensor_stride == [0, 0, 0]


def test_a_generative_decoder_survives_pruning_everything():
    x = ME.SparseTensor(np.ones((1, 2)), [[0, 0, 0, 0]], tensor_stride=4)
    up = ME.MinkowskiGenerativeConvolutionTranspose(2, 2, 2, 2, dimension=3)
    empty = ME.MinkowskiPruning()(up(x), np.zeros(8, bool))
    y = ME.MinkowskiBatchNorm(2)(up(empty))
    assert (y.F.shape, y.tensor_stride) == ((0, 2), [1, 1, 1])
    assert ME.MinkowskiGlobalMaxPooling()(y).F.shape == (0, 2)


def test_running_a_decoder_again_gives_the_same_keys():
    x, up = (
        line({0: 1}, tensor_stride=2),
        ME.MinkowskiGenerativeConvolutionTranspose(1, 1, 3, 2, dimension=1),
    )
    assert up(x).coordinate_map_key == up(x).coordinate_map_key


def test_synchronised_norm_keeps_its_keys_and_values():
    x, net = tensor(), ME.Sequential(ME.MinkowskiBatchNorm(3))
    keys, wanted = net.state_dict().keys(), net(x).F
    net = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(net)
    assert (type(net[0]), net.state_dict().keys()) == (ME.MinkowskiSyncBatchNorm, keys)
    assert_close(net(x).F, wanted)


def test_native_tensors_cross_over_both_ways():
    x = tensor()
    assert_close(ME.cat(x + x.native, x.native).F, mx.concatenate([2 * x.F, x.F], axis=1))
    coarse = mlx_lattice.nn.Conv3d(3, 3, kernel_size=2, stride=2)(x.native)
    y = ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(coarse)
    cells = by_coordinate(coarse.coords, coarse.feats)
    wanted = {tuple(row): cells[(row[0], *(c // 2 for c in row[1:]))] for row in x.C.tolist()}
    assert_same_rows(by_coordinate(y.C, y.F), wanted)
