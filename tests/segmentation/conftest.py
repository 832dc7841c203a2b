import json

import pytest

from mlx_lattice import io, segmentation as seg
from mlx_lattice.cli import main
from tests.segmentation.samples import quick


@pytest.fixture(scope="session")
def towns(tmp_path_factory):
    """Three labelled LAZ files, far from the origin like a real survey."""
    folder = tmp_path_factory.mktemp("towns")
    for seed in range(3):
        town = seg.generate_scene(seed, size=40, density=3)
        fields = {"classification": town.fields["label"], "intensity": town.fields["intensity"]}
        io.write_points(folder / f"{seed}.laz", town.xyz + [500_000, -4_000_000, 30], fields)  # noqa: RUF005
    return sorted(folder.iterdir())


@pytest.fixture(scope="session")
def trained(towns, tmp_path_factory):
    """A model folder, trained on the first two towns."""
    folder = tmp_path_factory.mktemp("trained")
    seg.train(towns[:2], folder, quick(steps=50, learning_rate=0.02), plots=False)
    return folder


@pytest.fixture
def cli(capsys):
    """Run a command that must succeed, and return its JSON result."""

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        assert status == 0, output.err
        return json.loads(output.out)

    return run


@pytest.fixture
def refusal(capsys):
    """Run a command that must fail, and return its one line of complaint."""

    def run(*arguments):
        assert main(list(map(str, arguments))) == 1
        output = capsys.readouterr()
        assert not output.out
        assert len(output.err.splitlines()) == 1
        return output.err

    return run
