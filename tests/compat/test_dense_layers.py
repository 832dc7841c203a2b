"""The dense layers against PyTorch's own."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.compat import nn
from tests.compat.helpers import assert_close

torch = pytest.importorskip("torch")

PLAIN = "GELU GLU Hardsigmoid Hardswish Identity LogSigmoid Mish RReLU ReLU ReLU6 SELU SiLU "
PLAIN += "Sigmoid Softsign Tanh Tanhshrink Dropout AlphaDropout"
LAYERS = [
    *((name, ()) for name in PLAIN.split()),
    *((name, (0.3,)) for name in ("CELU", "ELU", "Hardshrink", "LeakyReLU", "Softshrink")),
    *((name, (1,)) for name in ("LogSoftmax", "Softmax", "Softmin")),
    *((name, (4,)) for name in ("BatchNorm1d", "LayerNorm", "PReLU")),
    ("GELU", ("tanh",)),
    ("Hardtanh", (-2.0, 0.5)),
    ("Linear", (4, 3)),
    ("Softplus", (2.0, 3.0)),
    ("Threshold", (0.5, -7.0)),
]


@pytest.mark.parametrize("shape", [(9, 4), (3, 4, 4)])
@pytest.mark.parametrize(("name", "arguments"), LAYERS)
def test_values_gradients_and_keys(name, arguments, shape):
    torch.manual_seed(0)
    theirs, ours = getattr(torch.nn, name)(*arguments).eval(), getattr(nn, name)(*arguments).eval()
    for value in theirs.parameters():
        value.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    x = (4 * torch.randn(shape)).requires_grad_()
    y = theirs(x)
    cotangent = torch.randn(y.shape)
    y.backward(cotangent)
    (found,), (gradient,) = mx.vjp(
        ours, [mx.array(x.detach().numpy())], [mx.array(cotangent.numpy())]
    )
    assert_close(found, y.detach())
    assert_close(gradient, x.grad)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_batch_norm_trains_as_pytorchs_does(options):
    theirs, ours = torch.nn.BatchNorm1d(4, **options), nn.BatchNorm1d(4, **options)
    for rows in (5, 3, 8):
        x = 2 * torch.randn(rows, 4) + 1
        assert_close(ours(x.numpy()), theirs(x).detach(), atol=1e-4)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for key, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], value)


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.AlphaDropout(0.25)])
def test_dropout_keeps_the_mean(layer):
    mx.random.seed(0)
    x = mx.random.normal((200, 100))
    y = np.asarray(layer(x))
    assert np.unique(y, return_counts=True)[1].max() / y.size == pytest.approx(0.25, abs=0.02)
    assert y.mean() == pytest.approx(0, abs=0.03)


def test_normalize_has_a_finite_gradient_at_zero():
    x = mx.array([[0.0, 0], [3, 4]])
    assert_close(nn.functional.normalize(x), [[0, 0], [0.6, 0.8]])
    assert mx.isfinite(mx.grad(lambda v: nn.functional.normalize(v).sum())(x)).all()


def test_containers_index_as_pytorchs_do():
    def keys(library):
        inner = library.Sequential(library.ReLU(), library.Linear(1, 1), library.Embedding(2, 1))
        modules = library.ModuleList([library.Linear(1, 1), inner[1:]])
        modules.insert(0, library.ModuleDict({"a": library.PReLU()}))
        return set(modules.state_dict()), len(modules), bool(modules[3:]), bool(inner[0])

    assert keys(nn) == keys(torch.nn)
