"""Train with the default settings, and score surveys that differ from the training data.

python -m benchmarks.segmentation_accuracy [--data DIR] [--sets ahn terrain] [--seeds 0 1 2]

DIR holds the folders labelled/ (AHN and SemanticKITTI), surveys/ (LiDAR HD) and terrain/ (ISPRS).
Without it, generated towns stand in for AHN. If `pdal` is on the PATH, the errors of its ground
filter SMRF, with its defaults, stand beside ours. The status is 1 if a target is missed.
"""

import argparse
import functools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_lattice import io, segmentation
from mlx_lattice.io import PointCloud

DATA = Path(__file__).resolve().parents[2] / "shared/data"
OTHER, GROUND, BUILDING = 1, 2, 6
TOWN_DENSITY = 8.9  # 16 points a square metre, seen from above, like AHN
TERRAIN_FOLDS = 3
AHN_SECONDS = 180
ACCURACY_LOSS = {8: 0.005, 4: 0.02}
# What the first release scored.
KITTI_ACCURACY, KITTI_MIOU = 0.669, 0.234


class Row(NamedTuple):
    case: str
    accuracy: float
    target: float = 0.0
    ground_error: float | None = None
    smrf_error: float | None = None
    note: str = ""


def in_three_classes(path: Path) -> PointCloud:
    cloud = io.read_points(path)
    classes = cloud.fields["classification"]
    return cloud.with_fields(
        classification=np.where(np.isin(classes, (GROUND, BUILDING)), classes, OTHER)
    )


def disturbed(cloud: PointCloud, seed: int) -> Iterator[tuple[str, PointCloud, float]]:
    """The cloud as other surveys might have recorded it, each with the accuracy to reach."""
    rng, fields, count = np.random.default_rng(seed), cloud.fields, len(cloud)
    yield "as it is", cloud, 0.975
    under = rng.choice(np.flatnonzero(fields["classification"] == GROUND), 60)
    strays = cloud.select(np.append(np.arange(count), under))
    strays.xyz[count:] -= rng.uniform([-1, -1, 3], [1, 1, 40], (60, 3))
    strays.fields["classification"][count:] = OTHER
    yield "60 stray points below the ground", strays, 0.96
    angle = rng.uniform(0, 2 * np.pi)
    rise = (cloud.xyz - cloud.xyz[0]) @ [0.2 * np.cos(angle), 0.2 * np.sin(angle), 0]
    yield "on a slope of 20%", PointCloud(cloud.xyz + np.outer(rise, [0, 0, 1]), fields), 0.94
    scaled = (65535 * (fields["intensity"] / fields["intensity"].max()) ** 0.7).astype(np.uint16)
    yield "intensity on another scale", cloud.with_fields(intensity=scaled), 0.96
    ones = np.ones(count, np.uint8)
    yield "single returns", cloud.with_fields(return_number=ones, number_of_returns=ones), 0.94
    yield "a seventh of the points", cloud.select(rng.random(count) < 1 / 7), 0.90
    bare = PointCloud(cloud.xyz, {"classification": fields["classification"]})
    yield "positions only", bare, 0.93


def smrf_error(cloud: PointCloud) -> float | None:
    """The share of points that PDAL's filter gets wrong as ground or not, if PDAL is installed."""
    if not (pdal := shutil.which("pdal")):
        return None
    returns = {k: v for k, v in cloud.fields.items() if k in ("return_number", "number_of_returns")}
    with tempfile.TemporaryDirectory() as folder:
        given, filtered = Path(folder, "given.las"), Path(folder, "filtered.las")
        io.write_points(given, cloud.xyz, returns)
        subprocess.run(
            [pdal, "translate", given, filtered, "smrf"], check=True, capture_output=True
        )
        is_ground = io.read_points(filtered).fields["classification"] == GROUND
    return float(np.mean(is_ground != (cloud.fields["classification"] == GROUND)))


def train(sources: Any, seed: int, **options: Any) -> segmentation.TrainResult:
    with tempfile.TemporaryDirectory() as folder:
        settings = segmentation.TrainSettings(seed=seed, **options)
        result = segmentation.train(sources, folder, settings, plots=False)
    size = result.model.voxel_size
    print(f"  trained {result.steps} steps on voxels of {size:g} in {result.seconds:.0f} s")
    return result


def score(model: Any, case: str, cloud: PointCloud, target: float = 0.0) -> Row:
    report = segmentation.evaluate(model, cloud)
    errors = report["ground"]["total"], smrf_error(cloud)
    return Row(case, report["accuracy"], target, *errors, f"mIoU {report['miou']:.3f}")


def with_mean(rows: Iterator[Row], target: float) -> Iterator[Row]:
    seen = []
    for row in rows:
        seen.append((row.accuracy, row.ground_error, row.smrf_error))
        yield row
    accuracy, *errors = (None if None in c else float(np.mean(c)) for c in zip(*seen, strict=True))
    yield Row("mean of those files", accuracy, target, *errors)


def towns(_: Path, seed: int) -> Iterator[Row]:
    def town(number: int) -> PointCloud:
        cloud = segmentation.generate_scene(number, density=TOWN_DENSITY)
        classes = np.array([GROUND, BUILDING, OTHER, OTHER, OTHER])[cloud.fields["label"]]
        fields = {"classification": classes, "intensity": cloud.fields["intensity"]}
        return PointCloud(cloud.xyz, fields)

    model = train(town(0), seed).model
    yield from (score(model, case, cloud) for case, cloud, _ in disturbed(town(1), seed))


def ahn(data: Path, seed: int) -> Iterator[Row]:
    """One Dutch tile, on its neighbour and on the French tiles."""
    result = train(data / "labelled/train.laz", seed)
    model, test = result.model, io.read_points(data / "labelled/test.laz")
    if result.seconds > AHN_SECONDS:
        print(f"  that is over the {AHN_SECONDS} s allowed on two free cores")
    yield from (score(model, *case) for case in disturbed(test, seed))
    accuracy = segmentation.evaluate(model, test)["accuracy"]
    for bits, allowed in ACCURACY_LOSS.items():
        packed = segmentation.quantize_model(model, bits=bits)
        found = segmentation.evaluate(packed, test)["accuracy"]
        size = f"{packed.nbytes / model.nbytes:.2f} of the size"
        yield Row(f"quantised to {bits} bits", found, accuracy - allowed, note=size)
    french = sorted(data.glob("surveys/*.laz"))
    yield from with_mean((score(model, f.name, in_three_classes(f)) for f in french), 0.87)


def abroad(data: Path, seed: int) -> Iterator[Row]:
    """The French tiles, on the Dutch ones."""
    model = train([*map(in_three_classes, sorted(data.glob("surveys/*.laz")))], seed).model
    dutch = sorted(data.glob("labelled/*.laz"))
    yield from with_mean((score(model, f.name, in_three_classes(f)) for f in dutch), 0.87)


def cross_validated(
    clouds: dict[str, PointCloud], folds: int, seed: int, always: Sequence = ()
) -> Iterator[Row]:
    for fold in range(folds):
        held = list(clouds)[fold::folds]
        model = train([*always, *(c for name, c in clouds.items() if name not in held)], seed).model
        yield from (score(model, name, clouds[name]) for name in held)


def mixed(data: Path, seed: int) -> Iterator[Row]:
    """The Dutch tile and two French ones, on the other two."""
    french = {file.name: in_three_classes(file) for file in sorted(data.glob("surveys/*.laz"))}
    yield from with_mean(cross_validated(french, 2, seed, [data / "labelled/train.laz"]), 0.87)


def terrain(data: Path, seed: int, folds: int = TERRAIN_FOLDS) -> Iterator[Row]:
    """Some samples of the ISPRS filter test, on the others."""
    samples = {file.name: io.read_points(file) for file in sorted(data.glob("terrain/*.laz"))}
    yield from with_mean(cross_validated(samples, folds, seed), 0.955)


def semantickitti(data: Path, seed: int) -> Iterator[Row]:
    """One sweep from a car, on another."""
    first, second = sorted(data.glob("labelled/semantickitti_*_points.npy"))
    report = segmentation.evaluate(train(first, seed, ignore_labels=(0,)).model, second)
    yield Row(second.name, report["accuracy"], KITTI_ACCURACY)
    yield Row("its mIoU", report["miou"], KITTI_MIOU)


def main() -> int:
    sets = {each.__name__: each for each in (ahn, abroad, mixed, terrain, semantickitti, towns)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of labelled scans")
    parser.add_argument("--sets", nargs="+", choices=sets)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--folds", type=int, default=TERRAIN_FOLDS, help="for the terrain set")
    args = parser.parse_args()
    sets["terrain"], missed = functools.partial(terrain, folds=args.folds), 0
    print(f"{'':38}accuracy  target  ground error  SMRF's")
    for name in args.sets or (list(sets)[:-1] if args.data.is_dir() else ["towns"]):
        for seed in args.seeds:
            print(f"{name}, seed {seed}")
            for row in sets[name](args.data, seed):
                target = f"{row.target:.3f}" if row.target else ""
                ours, theirs = ("" if e is None else f"{e:.2%}" for e in row[3:5])
                verdict = " MISSED" * (row.accuracy < row.target)
                figures = f"{row.accuracy:8.4f}{target:>8}{ours:>14}{theirs:>8}"
                print(f"  {row.case:36}{figures}  {row.note}{verdict}", flush=True)
                missed += bool(verdict)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
