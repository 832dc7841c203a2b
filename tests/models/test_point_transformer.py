import itertools
import json
import pickle
import zlib
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_lattice
from mlx_lattice import SparseTensor, nn
from mlx_lattice.models import PointTransformerV3
from mlx_lattice.models.point_transformer import levels
from tests.ops.clouds import normal, tensor_on

# What model.py of Pointcept/PointTransformerV3, at commit 3229e9b, gives for `SETTINGS` with the
# weights of `seeded`, and with no shuffling: every 8th row of the result, and part of a gradient.
PUBLISHED = Path(__file__).parents[1] / "fixtures/point_transformer/published.npz"

SMALL = {
    "in_channels": 3,
    "stride": (2, 2),
    "enc_depths": (2, 4, 1),
    "enc_channels": (8, 16, 16),
    "enc_num_head": (1, 2, 4),
    "enc_patch_size": (32, 16, 8),
    "dec_depths": (2, 1),
    "dec_channels": (8, 12),
    "dec_num_head": (2, 1),
    "dec_patch_size": (32, 16),
    "drop_path": 0.0,
    "shuffle_orders": False,
}
PROMPTED = {"pdnorm_bn": True, "pdnorm_ln": True}
SETTINGS = {
    "default": {},
    "no_flash": {"enable_flash": False, "upcast_attention": True, "upcast_softmax": True},
    "one_order": {"order": "hilbert-trans"},
    "repeated_orders": {"order": ("z-trans", "hilbert", "hilbert")},
    "strides": {"stride": (1, 4)},
    "strides_beyond_the_cloud": {"stride": (8, 4)},
    "larger_decoder_patches": {"dec_patch_size": (50, 64)},
    "smaller_decoder_patches": {
        "enable_flash": False,
        "enc_patch_size": (12, 6, 8),
        "dec_patch_size": (4, 3),
    },
    "empty_stages": {"enc_depths": (0, 1, 0), "dec_depths": (1, 0), "dec_patch_size": (20, 9)},
    "cls_mode": {"cls_mode": True},
    "rpe": {"enable_rpe": True, "enable_flash": False},
    "post_norm": {"pre_norm": False},
    "projections": {"qkv_bias": False, "qk_scale": 0.9, "mlp_ratio": 1.5},
    "dropout_in_evaluation": {"attn_drop": 0.2, "proj_drop": 0.2, "drop_path": 0.3},
    "prompted": PROMPTED,
    "adaptive": PROMPTED | {"pdnorm_adaptive": True, "pdnorm_affine": False},
    "training": {},
}

_cells = np.argwhere(
    np.random.default_rng(0).random((3, 13, 9, 4)) < [[[[0.4]]], [[[0.03]]], [[[0.2]]]]
)
ROWS = np.ascontiguousarray(_cells, np.int32)
"""Three items, of which the second is shorter than a patch."""
FEATS, CONTEXT = normal(len(ROWS), 3), normal(1, 256, seed=1)


def seeded(name, shape):
    values = normal(*shape, seed=zlib.crc32(name.encode()))
    if len(shape) == 1:
        return (
            1 + 0.2 * np.abs(values) if name.endswith(("weight", "running_var")) else 0.2 * values
        )
    return values if "rpe" in name else values * np.float32(np.prod(shape[1:]) ** -0.5)


def weights_of(model):
    return dict(tree_flatten(model.parameters()))


def network(**settings):
    model = PointTransformerV3(**SMALL | settings).eval()
    return model.load_weights(
        [(k, mx.array(seeded(k, v.shape))) for k, v in weights_of(model).items()]
    )


def cloud(rows=ROWS):
    return SparseTensor(mx.array(rows), mx.array(FEATS))


def with_gradient(model, x, **prompt):
    def loss():
        y = model(x, **prompt)
        return y.feats.square().mean(), y.feats

    (_, out), gradients = mlx.nn.value_and_grad(model, loss)()
    return out, gradients["embedding"]["stem"]["conv"]["weight"]


def assert_near(actual, expected, share=2e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def test_the_stored_case(route, shared):
    case = np.load(shared / "checkpoints/ptv3_small_case.npz")
    config = json.loads(str(case["config"]))
    model = PointTransformerV3.from_pretrained(
        shared / "checkpoints/ptv3_small_weights.npz", **config
    )
    out, gradient = with_gradient(
        model, SparseTensor(mx.array(case["coords"]), mx.array(case["feats"]))
    )
    assert_near(out, case["out"])
    assert_near(gradient, case["gradient"])


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_gives_what_the_published_code_does(name):
    model, expected = network(**SETTINGS[name]).train(name == "training"), np.load(PUBLISHED)
    shuffled = np.random.default_rng(1).permutation(len(ROWS))
    x = SparseTensor(mx.array(ROWS[shuffled]), mx.array(FEATS[shuffled]))
    out, gradient = with_gradient(model, x, condition="S3DIS", context=mx.array(CONTEXT))
    rows = np.array(model(x).coords) if name == "cls_mode" else ROWS[shuffled]
    assert_near(np.array(out)[np.lexsort(rows.T[::-1])][::8], expected[f"{name}.out"])
    assert_near(gradient[:, 2, 2], expected[f"{name}.gradient"])
    if name == "training":
        assert_near(
            model.enc["enc2"]["down"].norm[0].running_var, expected["training.variance"], 1e-6
        )


def test_the_defaults_are_the_published_network():
    model = PointTransformerV3()
    assert sum(value.size for _, value in tree_flatten(model.trainable_parameters())) == 46_166_272
    assert json.loads(json.dumps(model.config)) == PointTransformerV3(**model.config).config
    rates = [
        [stage[f"block{i}"].drop_path.p for i in (0, 1)]
        for stage in (model.enc["enc4"], model.dec["dec0"])
    ]
    np.testing.assert_allclose(rates, [[0.3 * 12 / 13, 0.3], [0.3 / 7, 0]])


def test_negative_coordinates_count_from_their_corner_and_padding_is_ignored():
    x = tensor_on(ROWS - np.int32([0, 77, 0, 2**31 - 1]), FEATS, 5)
    y = network()(x)
    assert y.same_coords(x) and not y.feats[len(ROWS) :].any()
    assert_near(y.feats[: len(ROWS)], network()(cloud()).feats, 1e-5)
    encoder = network(cls_mode=True)
    far, near = encoder(cloud(ROWS - np.int32([0, 8, 0, 400]))), encoder(cloud())
    assert far.stride == (4, 4, 4) and mx.array_equal(
        far.coords + mx.array([0, 2, 0, 100]), near.coords
    )


@pytest.mark.parametrize("flash", [True, False])
def test_empty_items_and_no_rows(flash):
    model = network(enable_flash=flash, stride=(2, 4))
    spread = model(cloud(ROWS * np.int32([5, 1, 1, 1])))
    assert mx.array_equal(spread.feats, model(cloud()).feats)
    assert model(SparseTensor(mx.zeros((0, 4), mx.int32), mx.zeros((0, 3)))).shape == (0, 8)


def test_training_shuffles_the_orders_at_each_level_and_evaluation_does_not():
    settings = {"order": ("z", "hilbert"), "enc_depths": (2, 2, 0), "dec_depths": (1, 0)}
    model, x = network(**settings, shuffle_orders=True), cloud()
    assert mx.array_equal(model(x).feats, network(**settings)(x).feats)
    mx.random.seed(0)
    seen = {model.train()(x).feats[0, 0].item() for _ in range(24)}
    fixed = (
        network(**settings | {"order": o}).train()(x)
        for o in itertools.permutations(settings["order"])
    )
    assert len(seen) == 4 and seen > {y.feats[0, 0].item() for y in fixed}


@pytest.mark.slow
def test_a_compiled_function_shuffles_at_each_call(cpu_route):
    model, x = network(shuffle_orders=True).train(), cloud()
    state = [model.state, mx.random.state]
    run = mx.compile(lambda y: model(y).feats, inputs=state, outputs=state)
    assert len({round(run(x)[0, 0].item(), 4) for _ in range(6)}) > 2


@pytest.mark.slow
def test_traced_coordinates_with_declared_padding(cpu_route):
    model, x = network(order="z"), tensor_on(ROWS - np.int32([0, 3, 0, 0]), FEATS, 5)

    def run(coords, feats, count):
        return model(
            SparseTensor(coords, feats, active_rows=count, batch_counts=(0, 0, len(feats)))
        ).feats

    assert_near(mx.compile(run)(x.coords, x.feats, x.active_rows), model(x).feats, 1e-5)


@pytest.mark.parametrize("random", ["shuffle_orders", "drop_path", "attn_drop", "proj_drop"])
def test_a_checkpoint_draws_the_same_numbers_or_refuses(random):
    model, x = network(**{random: 0.3}).train(), cloud()

    def gradient(run):
        mx.random.seed(0)
        return mx.grad(lambda feats: run(x.replace(feats=feats)).feats[:, 0].square().sum())(
            x.feats
        )

    assert not mx.allclose(gradient(model), gradient(network().train()), atol=1e-3)
    assert_near(gradient(mlx_lattice.checkpoint(model)), gradient(model), 1e-5)
    with pytest.raises(ValueError, match=r"mlx_lattice\.checkpoint"):
        gradient(mx.checkpoint(model))


def test_orders_are_sorted_once_for_each_level(monkeypatch):
    calls, sort = [], mx.argsort
    monkeypatch.setattr(mx, "argsort", lambda *a, **k: calls.append(None) or sort(*a, **k))
    model, x = network(), cloud()
    with mlx_lattice.backend.using_route("cpu"):
        model(x), model(x)
    assert len(calls) == 2 + 4 + 1 and levels.corner_of(x) is None


def test_a_shared_prompted_norm_is_the_plain_one():
    plain = network()
    shared = PointTransformerV3(**SMALL, **PROMPTED, pdnorm_decouple=False).eval()
    shared.load_weights(list(zip(weights_of(shared), weights_of(plain).values(), strict=True)))
    assert mx.array_equal(shared(cloud()).feats, plain(cloud()).feats)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_half_precision_features(dtype):
    model = network(enable_rpe=True)
    out, gradient = with_gradient(model, cloud().astype(dtype))
    assert out.dtype == dtype and mx.isfinite(gradient).all()
    assert_near(out.astype(mx.float32), model(cloud()).feats, 0.1 if dtype == mx.bfloat16 else 0.02)


def test_it_is_quantised_saved_and_pickled(tmp_path):
    model, loaded = network(), PointTransformerV3(**SMALL).eval()
    exact = model(cloud()).feats
    model.save_weights(str(tmp_path / "float.safetensors"))
    again = PointTransformerV3.from_pretrained(tmp_path / "float.safetensors", **model.config)
    assert mx.array_equal(again(cloud()).feats, exact)
    for each in (model, loaded):
        mlx.nn.quantize(each, bits=8)
    assert not any(isinstance(m, nn.Linear | nn.SubmConv3d) for m in model.modules())
    assert_near(model(cloud()).feats, exact, 0.05)
    model.save_weights(str(tmp_path / "int8.safetensors"))
    for copy in (
        loaded.load_weights(str(tmp_path / "int8.safetensors")),
        pickle.loads(pickle.dumps(model)),
    ):
        assert mx.array_equal(copy(cloud()).feats, model(cloud()).feats)


@pytest.mark.parametrize("prefix", ["module.backbone.", "backbone.", "module.", ""])
def test_a_checkpoint_as_pointcept_saves_it(tmp_path, prefix):
    torch, model = pytest.importorskip("torch"), network()
    state = {
        prefix + name: torch.tensor(np.array(value)) for name, value in weights_of(model).items()
    }
    state[prefix + "embedding.stem.norm.num_batches_tracked"] = torch.tensor(5)
    state[prefix.removesuffix("backbone.") + "seg_head.weight"] = torch.ones(20, 8)
    saved = {"epoch": 3, "state_dict": state, "scaler": None, "best_metric_value": np.float64(0.7)}
    torch.save(saved, tmp_path / "model_best.pth")
    config = {name: value for name, value in SMALL.items() if name != "in_channels"}
    loaded = PointTransformerV3.from_pretrained(
        tmp_path / "model_best.pth", type="PT-v3m1", **config
    )
    assert mx.array_equal(loaded(cloud()).feats, model(cloud()).feats)
    encoder = PointTransformerV3.from_pretrained(
        tmp_path / "model_best.pth", enc_mode=True, **config
    )
    assert encoder(cloud()).channels == encoder.out_channels == 16


def test_a_checkpoint_that_does_not_fit_is_refused():
    weights, load = weights_of(network()), PointTransformerV3.from_pretrained
    both = {
        f"module.{who}.{k}": v + n
        for n, who in enumerate(("student", "teacher"))
        for k, v in weights.items()
    }
    for prefix in ("teacher", "module.teacher."):
        stem = load(both, prefix=prefix, **SMALL).embedding.stem["conv"].weight
        assert mx.array_equal(stem, weights["embedding.stem.conv.weight"] + 1)
    for message, checkpoint, changes in (
        (r"networks under \['student.', 'teacher.'\]", both, {}),
        ("holds no Point Transformer V3", {"conv.weight": mx.ones((2, 2))}, {}),
        ("rpe_table is missing", weights, {"enable_rpe": True}),
        ("qkv.bias has no place", weights, {"qkv_bias": False}),
        (r"fc1.weight has shape \(32, 8\), not \(16, 8\)", weights, {"mlp_ratio": 2}),
        ("type must be", weights, {"type": "PT-v3m2"}),
    ):
        with pytest.raises(ValueError, match=message):
            load(checkpoint, **SMALL | changes)


@pytest.mark.parametrize(
    "bad",
    [
        {"in_channels": 0},
        {"order": ("z", "peano")},
        {"order": ()},
        {"stride": (2,)},
        {"stride": (2, 0)},
        {"enc_depths": 2},
        {"enc_depths": ()},
        {"enc_patch_size": (32, 16, 8.5)},
        {"dec_channels": (8,)},
        {"dec_num_head": (3, 1)},
        {"mlp_ratio": 0},
        {"qk_scale": "auto"},
        {"drop_path": 1},
        {"attn_drop": -0.1},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} "):
        PointTransformerV3(**SMALL | bad)


def test_bad_input_is_named():
    model, x = network(**PROMPTED, pdnorm_adaptive=True), cloud()
    for message, tensor, prompt in (
        ("in_channels is 3", x.replace(feats=x.feats[:, :2]), {}),
        ("2 spatial axes", cloud(ROWS[:, :3]), {}),
        ("condition must be one of 'ScanNet'", x, {"condition": "Waymo"}),
        ("context is no array", x, {"condition": "S3DIS"}),
        (r"context has shape \(3, 256\)", x, {"condition": "S3DIS", "context": mx.ones((3, 256))}),
    ):
        with pytest.raises(ValueError, match=message):
            model(tensor, **prompt)
    with pytest.raises(ValueError, match="duplicate rows"):
        network()(cloud(ROWS // 2 - np.int32([0, 1, 0, 0])))
