"""What published code does to the libraries' tensors."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from mlx_lattice.compat import minkowski as ported
from mlx_lattice.torch import minkowski as ME, spconv, torchsparse
from mlx_lattice.torch.minkowski import functional as MEF
from mlx_lattice.torch.minkowski.utils import fnv_hash_vec, ravel_hash_vec
from mlx_lattice.torch.spconv import utils, voxels
from mlx_lattice.torch.torchsparse import functional as F, layers as spnn, points
from mlx_lattice.torch.torchsparse.utils import sparse_collate_fn
from tests.compat.helpers import assert_close, cloud
from tests.torch.networks import features, tensor


def dense_result(layer, x):
    grid = torch.zeros(x.batch_size, *x.spatial_shape, 3)
    grid[tuple(x.indices.T)] = x.features
    y = nn.functional.conv3d(
        grid.movedim(-1, 1), layer.weight.movedim(-1, 1), layer.bias, padding=1
    )
    return y.movedim(1, -1)[tuple(x.indices.T)]


def doubled(x):
    x.indices[:, 1:] *= 2


def doubled_unseen(x):
    x.indices.numpy()[:, 1:] *= 2


def appended(x):
    x._features = x.replace_feature(torch.cat([x.features, -x.features])).features
    x.indices = torch.cat([x.indices, x.indices + torch.tensor([0, 8, 0, 0])])


@pytest.mark.parametrize("change", [doubled, doubled_unseen, appended])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_sees_the_indices_as_they_are_now(change, mode):
    with mode():
        layer = spconv.SubMConv3d(3, 3, 3, indice_key="same")
        x = layer(tensor("spconv"))
        change(x)
        x.spatial_shape = [16] * 3
        assert_close(layer(x).features, dense_result(layer, x))


def test_writing_to_a_result_spoils_neither_another_nor_the_gradient():
    x, down = tensor("spconv"), spconv.SparseConv3d(3, 2, 2, 2)
    first, second = down(x), down(x)
    wanted, rows = torch.autograd.grad(second.features.sum(), down.weight), second.indices.clone()
    first.indices[:, 1:] *= 2
    first.features.mul_(2)
    assert torch.equal(second.indices, rows) and torch.equal(down(x).indices, rows)
    x.indices[:, 1:] = 0
    assert torch.equal(torch.autograd.grad(first.features.sum(), down.weight)[0], 2 * wanted[0])


def test_a_write_to_a_saved_input_is_noticed():
    x = tensor("spconv")
    y = spconv.SubMConv3d(3, 2, 3)(x)
    x.features.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.features.sum().backward()


@pytest.mark.parametrize(
    ("library", "read"),
    [
        ("spconv", lambda x: x.dense()),
        ("spconv", lambda x: spconv.SparseAvgPool3d(2)(x).features),
        ("torchsparse", spnn.GlobalAvgPool()),
        ("minkowski", lambda x: ME.MinkowskiAvgPooling(2, 2, dimension=3)(x).F),
        ("minkowski", lambda x: ME.MinkowskiPruning()(x, x.C[:, 1] > 2).F),
        ("minkowski", lambda x: ME.SparseTensor(x.F, x.C // 2).F),
        ("minkowski", lambda x: x.features_at_coordinates(x.C + torch.tensor([0, 0.3, 0, 0]))),
    ],
)
def test_a_write_to_the_input_of_a_linear_operation_is_harmless(library, read):
    def gradient(then):
        leaf = features(tensor(library)).requires_grad_()
        feats = leaf.clone()
        loss = read(tensor(library, feats)).square().sum()
        then(feats)
        return torch.autograd.grad(loss, leaf)[0]

    wanted = gradient(lambda feats: None)
    assert wanted.any() and torch.equal(gradient(torch.relu_), wanted)


def test_a_rebuilt_tensor_keeps_its_kernel_maps(cpu_route, monkeypatch):
    layer = spconv.SubMConv3d(3, 3, 3)
    y = layer(spconv.SparseConv3d(3, 3, 2, 2, indice_key="down")(tensor("spconv")))
    parts = (y.indices, y.spatial_shape, y.batch_size, y.grid, y.voxel_num, y.indice_dict)
    rebuilt = spconv.SparseConvTensor(y.features[:, :1], *parts)
    rebuilt._features = y.features[:, None]
    for name in ("benchmark_record", "thrust_allocator", "_timer", "force_algo", "int8_scale"):
        setattr(rebuilt, name, getattr(y, name))
    rebuilt = rebuilt.replace_feature(rebuilt.features[:, 0])
    monkeypatch.setattr(cpu_route, "count_distinct", None)
    assert_close(layer(rebuilt).features.detach(), dense_result(layer, y).detach())
    monkeypatch.undo()
    back = spconv.SparseInverseConv3d(3, 1, 2, "down")(rebuilt)
    assert torch.equal(back.indices, tensor("spconv").indices)
    assert torch.equal(back.indice_dict["down"].out_indices, y.indices)


def test_sparse_and_dense_layers_mix_and_no_rows_is_fine():
    net = spconv.SparseSequential(
        spconv.SubMConv3d(3, 4, 3),
        nn.BatchNorm1d(4),
        spconv.SparseMaxPool3d(2),
        spconv.SparseReLU(),
        grid=spconv.ToDense(),
        head=nn.Conv3d(4, 1, 4),
    )
    x = tensor("spconv")
    for rows in (x, x.select_by_index(x.features[:, 0] > 99)):
        net(rows).sum().backward()
    assert net(x).shape == (2, 1, 1, 1, 1)
    assert isinstance(net[0], spconv.conv.SparseConvolution)
    again = spconv.SparseConvTensor.from_dense(x.dense(channels_first=False))
    assert torch.equal(spconv.functional.sparse_add(x, again).dense(), 2 * x.dense())


@pytest.mark.parametrize(
    ("action", "fragment"),
    [
        (lambda x: spconv.SubMConv3d(3, 2, 3)(x.replace_feature(x.features[1:])), "row count"),
        (lambda x: spconv.SubMConv3d(3, 2, 3)(x.features), "pass a SparseConvTensor"),
        (lambda x: spconv.SubMConv3d(3, 2, 3).to("meta")(x), "move them to one"),
        (
            lambda x: spconv.SubMConv3d(3, 2, 3)(x.replace_feature(x.features.numpy())),
            "torch.Tensor",
        ),
        (lambda x: spconv.SubMConv3d(2**20, 2**20, 3), "too large"),
        (
            lambda x: spconv.SparseSequential(
                *(spconv.SubMConv3d(3, 3, size, indice_key="a") for size in ((3, 1, 3), (1, 3, 3)))
            )(x),
            "give each its own",
        ),
    ],
)
def test_bad_input_is_named(action, fragment):
    with pytest.raises(ValueError, match=fragment):
        action(tensor("spconv"))


def test_points_become_voxels_and_come_back():
    cloud, arguments = torch.rand(50, 4), ([0.5] * 3, [0, 0, 0, 1, 1, 0.5], 4, 10, 50)
    grouped, _, counts, owners = utils.PointToVoxel(*arguments).generate_voxel_with_id(cloud)
    means = (grouped.sum(dim=1) / counts[:, None]).requires_grad_()
    utils.gather_features_by_pc_voxel_id(means, owners)[:, 0].sum().backward()
    assert torch.equal(means.grad[:, 0].int(), counts)
    assert counts.sum() == (cloud[:, 2] < 0.5).sum()
    wrapped = voxels.Point2VoxelCPU3d(*arguments).point_to_voxel(voxels.from_numpy(cloud.numpy()))
    np.testing.assert_array_equal(wrapped[0].numpy(), grouped)


def as_lists(value):
    value = getattr(value, "F", value)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [as_lists(each) for each in value]
    return np.round(value.tolist(), 4).tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize(
    "read",
    [
        lambda me, x: (x.C, x.unique_index, x.inverse_mapping, x.tensor_stride, x.D, len(x)),
        lambda me, x: (x.decomposed_coordinates_and_features, x.decomposition_permutations),
        lambda me, x: (x.coordinates_at(1), x.features_at(0), x.coordinates_and_features_at(1)),
        lambda me, x: (x.slice(x), x.cat_slice(x), x.slice(x).C, x.dense()),
        lambda me, x: (me.sum(x, x), me.var([x, 2 * x]), 1 - x / 2, (-x) ** 2, me.cat([x, x])),
        lambda me, x: x.features_at_coordinates(x.C[:5]),
        lambda me, x: x.coordinate_manager.kernel_map(x.coordinate_map_key, x.coordinate_map_key),
        lambda me, x: x.coordinate_manager.origin_map(x.coordinate_map_key),
        lambda me, x: me.MinkowskiToSparseTensor()(me.MinkowskiToDenseTensor()(x)),
        lambda me, x: me.MinkowskiStackMean(me.MinkowskiTanh(), me.MinkowskiStableInstanceNorm(3))(
            x
        ),
        lambda me, x: me.MinkowskiInterpolation(True, True)(x, x.slice(x)),
    ],
)
def test_minkowski_tensors_answer_as_those_of_compat(read):
    coords, feats = cloud(side=3)
    coords[-1] = coords[0]
    found = read(ME, ME.SparseTensor(torch.tensor(feats), torch.tensor(coords)))
    np.testing.assert_equal(
        as_lists(found), as_lists(read(ported, ported.SparseTensor(feats, coords)))
    )


def test_the_manager_numbers_rows_in_int64_as_scatter_needs():
    x = tensor("minkowski")
    manager, key = x.coordinate_manager, x.coordinate_map_key
    rows = [
        *manager.insert_and_map(x.C)[1],
        *manager.stride_map(key, manager.stride(key, 2)),
        *manager.union_map([key, key], ME.CoordinateMapKey(4)),
    ]
    assert {each.dtype for each in rows} == {torch.int64}


def test_minkowski_tensors_change_in_place_and_need_one_key():
    x, other = tensor("minkowski"), tensor("minkowski")
    held, wanted = x.F, (2 * x.F).relu()
    x += x
    assert MEF.relu(x, inplace=True).F is held and torch.equal(held, wanted)
    assert MEF.mse_loss(x, wanted) == 0
    with pytest.raises(AssertionError, match="same coordinate_map_key"):
        ME.cat(x, other)


def test_the_backward_pass_leaves_the_global_manager_alone():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        feats = torch.ones(2, 1, requires_grad=True)
        x = ME.SparseTensor(feats, torch.zeros(2, 4))
        assert x.coordinate_manager is ME.global_coordinate_manager()
        ME.clear_global_coordinate_manager()
        x.F.sum().backward()
        assert (ME.global_coordinate_manager(), feats.grad.tolist()) == (None, [[1], [0]])
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode(0))


def test_torchsparse_tensors_hand_their_caches_on():
    x = tensor("torchsparse")
    x._caches.mine = "kept"
    y = spnn.Conv3d(3, 2, 2, 2)(x)
    rebuilt = torchsparse.SparseTensor(y.F, y.C.clone(), y.s)
    up = spnn.Conv3d(2, 1, 2, 2, transposed=True)
    with pytest.raises(ValueError, match="Hand _caches on"):
        up(rebuilt)
    rebuilt._caches = y._caches
    back = torchsparse.cat([up(rebuilt), x])
    assert (torch.equal(back.C, x.C), back.s, back._caches.mine) == (True, (1, 1, 1), "kept")
    means = [x.F[x.C[:, 0] == item].mean(dim=0) for item in (0, 1)]
    assert_close(spnn.GlobalAvgPool()(torchsparse.generative_add(x, x)), 2 * torch.stack(means))
    assert spnn.SparseCrop(coords_max=(2, 2, 2))(x).C[:, 1:].max() == 1


def batch_last(items, side, order):
    cells = torch.rand(items, side, side, 3).lt(0.4).nonzero().int().roll(-1, dims=1)
    orders = {
        "by item": cells,
        "sorted": cells.unique(dim=0),
        "hashed": cells[F.sphash(cells).argsort()],
    }
    return torchsparse.SparseTensor(torch.ones(len(cells), 1), orders[order])


@pytest.mark.parametrize("order", ["by item", "sorted", "hashed"])
@pytest.mark.parametrize(("items", "side"), [(1, 6), (1, 70), (2, 20)])
def test_coordinates_with_the_batch_index_last_are_refused(items, side, order):
    x, layer = batch_last(items, side, order), spnn.Conv3d(1, 1)
    with pytest.raises(ValueError, match="batch index last"):
        layer(x)
    layer(torchsparse.SparseTensor(x.F, x.C.roll(1, dims=1)))


def test_many_flat_items_run_if_they_are_collated_or_have_a_range():
    cells = torch.tensor([[0, 0, 0], [0, 1, 0]], dtype=torch.int32)
    x = sparse_collate_fn([{"x": torchsparse.SparseTensor(torch.ones(2, 1), cells)}] * 9)["x"]
    net = nn.Sequential(spnn.Conv3d(1, 1), spnn.ReLU(), spnn.Conv3d(1, 1))
    ranged = torchsparse.SparseTensor(x.F, x.C, spatial_range=(9, 2, 2, 1))
    assert torch.equal(net(pickle.loads(pickle.dumps(x)).to("cpu")).F, net(ranged).F)


@pytest.mark.parametrize(
    "habit",
    [
        lambda x: x.cmaps,
        lambda x: x.check(),
        lambda x: F.calc_ti_weights(x.C.float(), torch.zeros(8, len(x.C))),
        lambda x: spnn.Conv3d(3, 3, 3, 1, 1, True),
    ],
)
def test_the_habits_of_an_older_torchsparse_are_refused(habit):
    with pytest.raises(
        (AttributeError, ValueError), match=r"TorchSparse 2\.[01] (and earlier|added)"
    ):
        habit(tensor("torchsparse"))


def test_points_go_to_voxels_and_back_by_their_hashes():
    cells = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [1, -1, 0, 0]])
    positions = torch.tensor([[0, 0.5, 0.5, 0.25], [0, 0.5, 0.1, 0.9], [0, 7, 7, 7]])
    own = positions.floor().int()
    owners = F.sphashquery(F.sphash(own), F.sphash(cells))
    means = F.spvoxelize(torch.tensor([[1.0], [3], [9]]), owners, F.spcount(owners, 3))
    assert (owners.tolist(), means.tolist()) == ([1, 1, -1], [[0], [2], [0]])
    corners = F.sphashquery(F.sphash(own, F.get_kernel_offsets(2)), F.sphash(cells)).T
    weights = F.calc_ti_weights(positions[:, 1:], corners)
    assert_close(
        F.spdevoxelize(torch.tensor([[20.0], [10], [5]]), corners, weights), [[12.5], [19], [0]]
    )
    table = points.GPUHashTable()
    table.insert_coords(cells[:, [1, 2, 3, 0]])
    assert torch.equal(table.lookup_coords(own[:, [1, 2, 3, 0]], 2, 1, 8) - 1, corners)


def test_minkowski_hashes_rows():
    # The first is the published FNV-1 hash of the text "foobar".
    assert fnv_hash_vec(np.array([list(b"foobar")])).tolist() == [0x340D8765A4DDA9C2]
    assert ravel_hash_vec(np.array([[-1, 5], [0, 7], [1, 6]])).tolist() == [0, 5, 7]
