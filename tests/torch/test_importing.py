"""`install` changes the whole process, so each test starts one."""

import subprocess
import sys
import textwrap

import pytest

LOADER = """
import sys
import numpy as np, torch
import MinkowskiEngine as ME, spconv.pytorch as spconv, torchsparse
from cumm import tensorview as tv
from spconv.utils import Point2VoxelCPU3d
from torchsparse.utils.collate import sparse_collate_fn
from torchsparse.utils.quantize import sparse_quantize

class Clouds(torch.utils.data.Dataset):
    voxelizer = Point2VoxelCPU3d([0.5] * 3, [0, 0, 0, 1, 1, 1], 3, 10, 2)
    def __len__(self):
        return 2
    def __getitem__(self, index):
        points = np.random.default_rng(index).random((200, 3), np.float32)
        coords, feats = ME.utils.sparse_quantize(points, points, quantization_size=0.5)
        cells, kept = sparse_quantize(points, 0.5, return_index=True)
        boxed = self.voxelizer.point_to_voxel(tv.from_numpy(points))[1].numpy()
        sample = {"x": torchsparse.SparseTensor(points[kept], cells), "boxed": boxed}
        return (coords, feats), sample | {"from": spconv.SubMConv3d.__module__}

def collate(samples):
    pairs, dicts = zip(*samples)
    return ME.utils.batch_sparse_collate(pairs), sparse_collate_fn(list(dicts))

if __name__ == "__main__":
    conv = ME.MinkowskiConvolution(3, 2, 3, dimension=3)
    conv(ME.SparseTensor(torch.ones(1, 3), torch.zeros(1, 4)))
    for method in sys.argv[1:]:
        options = {"collate_fn": collate, "multiprocessing_context": method, "timeout": 200}
        loader = torch.utils.data.DataLoader(Clouds(), 2, num_workers=1, **options)
        (((coords, feats), batch),) = loader
        x, y = conv(ME.SparseTensor(feats, coords)), torchsparse.nn.Conv3d(3, 2)(batch["x"])
        print(method, len(x.F), len(y.F), list(batch["boxed"].shape), batch["from"][0])
"""


def python(folder, program, *arguments, runner=()):
    (folder / "program.py").write_text(textwrap.dedent(program))
    command = [sys.executable, *runner, folder / "program.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_an_unedited_script_runs_with_workers_of_each_kind(tmp_path):
    lines = python(tmp_path, LOADER, "fork", "spawn", runner=("-m", "mlx_lattice.torch"))
    ending = "16 16 [2, 8, 3] mlx_lattice.torch.spconv.conv"
    assert lines == [f"fork {ending}", f"spawn {ending}"]


def test_the_libraries_have_their_modules_and_name_what_they_lack(tmp_path):
    (tmp_path / "torchsparse.py").write_text("raise SystemExit('the installed one was imported')")
    program = """
    import importlib.util, pickle, sys
    import mlx_lattice, mlx_lattice.torch
    assert "torch" not in sys.modules
    mlx_lattice.torch.install()
    import spconv
    mlx_lattice.torch.install()
    spconv.constants.SPCONV_USE_DIRECT_TABLE = float(spconv.__version__[2:]) < 2.2
    import spconv.pytorch as spconv, MinkowskiEngine as ME, torchsparse.nn.functional as F
    from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
    from MinkowskiEngine.modules.resnet_block import BasicBlock
    from spconv.core import ConvAlgo
    assert ME.MinkowskiConvolution is MinkowskiConvolution and ME.MinkowskiOps.cat is ME.cat
    assert issubclass(spconv.SubMConv3d, spconv.conv.SparseConvolution)
    assert importlib.util.find_spec("spconv") and F.conv_config.get_default_conv_config()
    F.set_global_conv_config(F.get_default_conv_config())
    for each in (ME.utils.batch_sparse_collate, ME.utils.SparseCollation(), ME.MinkowskiReLU()):
        pickle.loads(pickle.dumps(each))
    lines = ["ME.spmm", "import spconv.pytorch.hash", "from spconv.utils import rbbox_iou"]
    for line in [*lines, "from torchsparse import PointTensor"]:
        try:
            exec(line)
        except (AttributeError, ImportError) as error:
            print(str(error).split(". ")[0].split("does not provide ")[1])
    """
    wanted = ["MinkowskiEngine.spmm", "spconv.pytorch.hash", "spconv.utils.rbbox_iou"]
    older = "torchsparse.PointTensor, which is from TorchSparse 2.0 or earlier"
    assert " ".join(python(tmp_path, program)) == " ".join([*wanted, older])


def test_a_real_library_that_is_imported_is_not_replaced(monkeypatch):
    from mlx_lattice.torch import install

    monkeypatch.setitem(sys.modules, "MinkowskiEngine", pytest)
    before = list(sys.meta_path), list(sys.path)
    with pytest.raises(RuntimeError, match=r"has been imported already.*before importing it"):
        install()
    assert (sys.meta_path, sys.path) == before


def test_a_model_that_spconv_has_pickled_whole_runs(tmp_path):
    real, torch = pytest.importorskip("spconv.pytorch"), pytest.importorskip("torch")
    net = real.SparseSequential(real.SparseConv2d(1, 1, 2, 2), real.SparseMaxPool2d(2))
    torch.nn.init.ones_(net[0].weight), torch.nn.init.ones_(net[0].bias)
    torch.save(net, tmp_path / "net.pt")
    program = """
    import sys, torch, spconv.pytorch as spconv
    net = torch.load(sys.argv[1], weights_only=False)
    net.load_state_dict(net.state_dict())
    print(net(spconv.SparseConvTensor.from_dense(torch.ones(1, 4, 4, 1))).features.item())
    """
    runner = ("-m", "mlx_lattice.torch")
    assert python(tmp_path, program, tmp_path / "net.pt", runner=runner) == ["5.0"]
