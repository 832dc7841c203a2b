import argparse
import collections
import io
import pickle
import subprocess
import sys
import zipfile

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice._util import pickles
from mlx_lattice.convert import read_checkpoint

torch = pytest.importorskip("torch")


@pytest.fixture(params=["zip", "legacy", "protocol 5"])
def saved(request, tmp_path):
    def save(content):
        torch.save(
            content,
            tmp_path / "net.pth",
            pickle_protocol=5 if request.param == "protocol 5" else 2,
            _use_new_zipfile_serialization=request.param != "legacy",
        )
        return tmp_path / "net.pth"

    return save


def assert_same(found, state):
    assert list(found) == list(state)
    for key, tensor in state.items():
        dtype = str(tensor.dtype).replace("torch", "mlx.core").replace("float64", "float32")
        assert (str(found[key].dtype), found[key].shape) == (dtype, tensor.shape), key
        wanted = tensor.float() if tensor.dtype == torch.float64 else tensor
        assert found[key].tolist() == wanted.tolist(), key


def test_every_dtype_and_view_gives_what_was_saved(saved):
    base = torch.arange(24.0).reshape(2, 3, 4) / 7
    names = ["float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    marked = base + 1
    marked.note = "an attribute"
    state = {name: base.to(getattr(torch, name)) for name in names} | {
        "base": base,
        "tied": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1, 1:, ::2],
        "expanded": base[0, 0].expand(3, 4),
        "empty": torch.ones(0, 3),
        "scalar": torch.tensor(2**40),
        "parameter": torch.nn.Parameter(base * 2),
        "marked": marked,
        "uint16": base.to(torch.uint16),
    }
    assert_same(read_checkpoint(saved(state)), state)


class Settings(dict):
    """Like EasyDict, it has its items as attributes too."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("nest", ["model_state", "state_dict", "model", "model_state_dict"])
@pytest.mark.parametrize("holder", [dict, Settings, argparse.Namespace])
def test_whatever_lies_beside_the_weights_is_passed_over(saved, tmp_path, nest, holder):
    state, cycle = torch.nn.BatchNorm1d(2).state_dict(), []
    cycle.append(cycle)
    beside = {
        "best": np.float64(0.7),
        "history": np.arange(5),
        "model": Settings(name="ResUNet", planes={1, 2}),
        "args": argparse.Namespace(lr=0.1, dtype=torch.float16, size=torch.Size([1])),
        "optimizer": {"state": {0: {"mean": torch.ones(2, dtype=torch.complex64)}, (1, 2): b"x"}},
        "sparse": torch.eye(2).to_sparse(),
        "cycle": cycle,
        "call": Writes(tmp_path / "written"),
    }
    wrapped = collections.OrderedDict((f"module.{key}", value) for key, value in state.items())
    assert_same(read_checkpoint(saved(holder(**beside | {nest: wrapped}))), state)
    assert not (tmp_path / "written").exists()


def test_a_whole_model_gives_its_state_dict(saved):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    assert_same(read_checkpoint(saved(model)), model.state_dict())
    assert_same(read_checkpoint(saved({"model": model, "epoch": 1})), model.state_dict())


def test_another_entry_is_read_by_its_key(saved):
    state = {"w": torch.rand(2)}
    path = saved({"ema": state, "state_dict": {"w": torch.rand(2)}})
    assert_same(read_checkpoint(path, key="ema"), state)
    with pytest.raises(ValueError, match=r"no tensors under 'net'.*\['ema', 'state_dict'\]"):
        read_checkpoint(path, key="net")


def test_reading_imports_nothing(saved):
    path = saved({"model": {"w": torch.ones(2)}, "settings": Settings(a=1)})
    program = (
        "import sys; from mlx_lattice.convert import read_checkpoint as read;"
        "print(read(sys.argv[1])['w'].tolist(), {'torch', 'tests'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.stdout == "[1.0, 1.0] set()\n", done.stderr


@pytest.mark.parametrize(
    ("make", "fragment"),
    [
        (lambda: torch.ones(2, device="meta"), "w is a meta tensor"),
        (lambda: torch.eye(2).to_sparse(), "w is not a dense tensor"),
        (lambda: torch.ones(2, dtype=torch.complex64), "w is a Complex"),
        (lambda: torch.ones(2)._neg_view(), "w is a negated view"),
        (lambda: torch.ones(1).expand(2**20, 2**20), "64 times its size"),
    ],
)
def test_weights_that_cannot_be_read_are_named(saved, make, fragment):
    with pytest.raises(ValueError, match=rf"net\.pth.*{fragment}"):
        read_checkpoint(saved({"w": make()}))


def test_endless_nesting_is_refused(saved):
    nest, module = {}, torch.nn.Linear(1, 1)
    nest["model"], module.itself = nest, module
    with pytest.raises(ValueError, match="nested more than 16 deep"):
        read_checkpoint(saved(nest))
    with pytest.raises(ValueError, match="64 levels"):
        read_checkpoint(saved(module))


def test_deep_keys_and_wild_memo_indices_cost_nothing():
    deep_key = b"}" + b")" + pickle.TUPLE1 * 200_000 + b"Ns"
    far_memo = pickle.LONG_BINPUT + b"\xff" * 4
    assert pickles.read_pickle(io.BytesIO(deep_key + far_memo + b".")) == {}


def test_a_pickle_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(pickles, "MOST_INSTRUCTIONS", 1000)
    with pytest.raises(ValueError, match="more than 1,000 items"):
        read_checkpoint(saved({"w": torch.ones(2), "log": list(range(1000))}))


def test_archives_from_other_machines_and_settings(tmp_path):
    state, path = {"w": torch.rand(5)}, tmp_path / "net.pth"
    torch.serialization.set_crc32_options(False)
    torch.save(state, path)
    torch.serialization.set_crc32_options(True)
    assert_same(read_checkpoint(path), state)
    torch.save(state, path)
    swapped = {"byteorder": b"big", "0": state["w"].numpy().byteswap().tobytes()}
    other = zipfile.ZipFile(tmp_path / "big.pth", "w", zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path) as archive, other:
        for name in archive.namelist():
            other.writestr(name, swapped.get(name.rpartition("/")[2]) or archive.read(name))
    assert_same(read_checkpoint(tmp_path / "big.pth"), state)


def test_any_damage_gives_tensors_or_an_error_that_names_the_file(saved, rng):
    path = saved({"model": torch.nn.Linear(2, 3), "best": np.float32(1)})
    whole, refused = path.read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(damaged if rng.random() < 0.9 else whole[: rng.integers(len(whole))])
        try:
            assert all(isinstance(value, mx.array) for value in read_checkpoint(path).values())
        except ValueError as error:
            assert "net.pth" in str(error)
            refused += 1
    assert refused > 30
