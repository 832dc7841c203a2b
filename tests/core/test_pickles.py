"""The fixture was written by the first release, with the results that it computed."""

import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import SparseTensor, core, nn, ops
from mlx_lattice.compat.tensor import Tensor
from mlx_lattice.core import pickling
from tests import public_api

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pickles" / "version_1.pickle"


@pytest.fixture(params=["version 1", "stored again"])
def stored(request):
    loaded = pickle.loads(FIXTURE.read_bytes())
    return loaded if request.param == "version 1" else pickle.loads(pickle.dumps(loaded))


def test_modules_give_their_old_results_on_stored_tensors(stored):
    assert len(stored["calls"]) == 14
    for name, (module, x, expected) in stored["calls"].items():
        y = module(x)
        found = y if isinstance(y, mx.array) else getattr(y, "native", y).feats
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)


def test_identities_and_records_come_back_whole(stored):
    fine, coarse, key = stored["fine"], stored["coarse"], stored["key"]
    assert key == coarse.coord_key and len(coarse.batch_counts) == 3
    manager = coarse.coord_manager
    on_key = SparseTensor(coarse.coords, coarse.feats, 2, coord_key=key, coord_manager=manager)
    assert nn.ConvTranspose3d(3, 1)(on_key).coord_key == fine.coord_key
    field, voxels = stored["field"]
    np.testing.assert_allclose(field.sparse().feats, voxels, atol=1e-6)
    point_map, values = stored["point map"]
    found = ops.interpolate_point_features(fine.feats, point_map)
    np.testing.assert_allclose(found, values, atol=1e-6)
    relation = ops.submanifold_kernel_relation(fine, kernel_size=(3, 1, 1))
    assert stored["relation"].edges.in_rows.tolist() == relation.edges.in_rows.tolist()
    assert stored["neighbors"].distances.tolist() == ops.knn_relation(fine, k=2).distances.tolist()
    assert core.dequantize_weight(stored["weight"]).shape == (2, 3)


def test_a_new_process_opens_it_with_nothing_imported():
    program = f"import pickle; print(len(pickle.load(open({str(FIXTURE)!r}, 'rb'))['calls']))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "14\n"


def test_new_pickles_name_only_public_paths(stored):
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    kinds = (mlx.nn.Module, SparseTensor, core.TensorField, Tensor)
    stored["names"] = [x for x in stored["names"] if inspect.isclass(x) and issubclass(x, kinds)]
    Recorder(io.BytesIO(pickle.dumps(stored))).load()
    ours = {name for name in named if name.startswith("mlx_lattice")}
    assert len(ours) > 200 and ours <= public_api.current().keys()


def test_a_newer_version_is_refused(stored, monkeypatch):
    modules = [each for each in stored["names"] if inspect.isclass(each)]
    modules = [each for each in modules if issubclass(each, mlx.nn.Module)]
    assert all(issubclass(each, pickling.Versioned) for each in modules)
    values = [nn.ReLU(), stored["fine"], stored["field"][0], *stored["calls"]["spconv"][:2]]
    values.append(stored["calls"]["program"][0])
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", 3)
        written = list(map(pickle.dumps, values))
    for data in written:
        with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
            pickle.loads(data)
