"""spconv 1 stored a kernel as (kx, ky, kz, in, out), and some layers of 2.1 as (…, out, in)."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import convert, nn
from mlx_lattice.cli import main
from mlx_lattice.compat import spconv
from tests.compat.helpers import assert_close, cloud

AXES = {"KRSC": (0, 1, 2, 3, 4), "RSCK": (1, 2, 3, 4, 0), "RSKC": (1, 2, 3, 0, 4)}
# Each layer's weight as we hold it, (out, kx, ky, kz, in).
SHAPES = {0: (16, 3, 3, 3, 4), 2: (16, 3, 3, 3, 16), 3: (8, 3, 1, 1, 16), 4: (5, 1, 1, 1, 8)}
WEIGHTS = {i: np.random.default_rng(i).normal(size=shape) / 9 for i, shape in SHAPES.items()}


def stored(weight, layout):
    shaped = weight.transpose(AXES[layout])
    # In every release, a layer of size 1 reads its buffer as (in, out).
    return weight.squeeze().T.reshape(shaped.shape) if weight[0, ..., 0].size == 1 else shaped


def checkpoint(layouts):
    state = {}
    for (index, weight), layout in zip(WEIGHTS.items(), layouts, strict=True):
        state[f"{index}.weight"] = stored(weight, layout)
        state |= {"1.weight": np.ones(16)} if index == 0 else {}
    return state


def network(make):
    layers = [make(s[-1], s[0], kernel_size=s[1:-1], bias=False) for s in SHAPES.values()]
    return mlx.nn.Sequential(layers[0], spconv.nn.LayerNorm(16, bias=False), *layers[1:])


@pytest.mark.parametrize(
    "layouts", [*([each] * 4 for each in AXES), ["KRSC", "RSKC", "KRSC", "RSKC"]], ids="-".join
)
def test_every_layout_gives_the_same_network(layouts):
    state, native, ported = checkpoint(layouts), network(nn.SubmConv3d), network(spconv.SubMConv3d)
    convert.load_checkpoint(native, state, "spconv")
    converted = convert.convert_state_dict(state, "spconv").weights
    for index, weight in WEIGHTS.items():
        assert_close(native.layers[index].weight, weight)
        assert_close(converted[f"{index}.weight"], weight)
    spconv.nn.load_state_dict(ported, state)
    x = spconv.SparseConvTensor(*cloud(4)[::-1], [8] * 3, 2)
    assert_close(ported(x).features, native(x.native).feats)


def test_a_lone_stem_of_spconv_1_is_converted_and_a_dense_head_is_left():
    head, flat = np.ones((2, 64, 3, 3)), np.random.default_rng(0).random((3, 3, 64, 32))
    state = {"stem.weight": stored(WEIGHTS[0], "RSCK"), "head.weight": head, "bev.weight": flat}
    done = convert.convert_state_dict(state, "spconv")
    assert_close(done.weights["stem.weight"], WEIGHTS[0])
    assert_close(done.weights["bev.weight"], flat.transpose(3, 0, 1, 2))
    assert_close(done.weights["head.weight"], head)
    assert (done.notes, done.manifest("")["source_kernel_layout_policy"]) == ((), "spconv_xyz_i_o")


@pytest.mark.parametrize("layout", AXES)
def test_where_shapes_cannot_tell_the_caller_must(tmp_path, capsys, layout):
    weight = np.random.default_rng(0).random((3,) * 5)
    state, layer = {"weight": stored(weight, layout)}, spconv.SubMConv3d(3, 3, 3, bias=False)
    with pytest.raises(ValueError, match=r"KRSC.*RSCK.*weight_layout="):
        layer.load_state_dict(state)
    layer.load_state_dict(state, weight_layout=layout)
    assert_close(layer.weight, weight)
    np.savez(tmp_path / "net.npz", **state)
    out = str(tmp_path / "out.safetensors")
    command = ["convert", str(tmp_path / "net.npz"), "--from", "spconv", "--out", out]
    assert (main(command), "--weight-layout" in capsys.readouterr().err) == (1, True)
    assert main([*command, "--weight-layout", layout.lower()]) == 0
    assert_close(mx.load(out)["weight"], weight)


def test_three_inputs_or_three_outputs_are_told_apart_by_the_bias():
    state = {"a.weight": np.ones((3, 3, 3, 3, 16))}
    with pytest.raises(ValueError, match=r"16 to 3 channels.*3 to 16 channels"):
        convert.convert_state_dict(state, "spconv")
    for width in (3, 16):
        done = convert.convert_state_dict(state | {"a.bias": np.ones(width)}, "spconv")
        assert done.weights["a.weight"].shape == (width, 3, 3, 3, 19 - width)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_downsampling_1x1_kernel_is_refused_until_its_stride_is_stated(tmp_path, capsys, stride):
    theirs = spconv.SparseSequential(downsample=spconv.SparseConv3d(4, 8, 1, stride, bias=False))
    np.savez(tmp_path / "net.npz", **theirs.state_dict())
    sizes, out = tmp_path / "sizes.json", str(tmp_path / "out.safetensors")
    sizes.write_text('{"downsample.weight": {"kernel_size": 1, "stride": 2}}')
    command = ["convert", str(tmp_path / "net.npz"), "--from", "spconv", "--out", out]
    assert (main(command), "--unstrided" in capsys.readouterr().err) == (1, True)
    assert main([*command, "--unstrided", *["--kernels", str(sizes)] * (stride - 1)]) == 0
    feats = cloud(4)[1][:1]
    x = spconv.SparseConvTensor(feats, np.zeros((1, 4), np.int32), [8] * 3, 1)
    assert_close(
        feats @ np.array(mx.load(out)["downsample.weight"]).squeeze().T, theirs(x).features
    )


def test_another_1x1_kernel_is_read_at_stride_1_with_a_note():
    (note,) = convert.convert_state_dict({"a.weight": np.ones((2, 1, 1, 1, 3))}, "spconv").notes
    assert "stride 1" in note


@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 16), (1, 1, 1, 32, 16)])
def test_a_1x1_kernel_that_means_the_same_at_any_stride_is_taken(shape):
    layout = "KRSC" if shape[-2] == 1 else "RSCK"
    assert convert.convert_state_dict(
        {"down.weight": np.ones(shape)}, "spconv", weight_layout=layout
    ).kernels
