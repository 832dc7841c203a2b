"""Train with the default settings on one scan, and score another, also when quantised.

python -m benchmarks.segmentation_accuracy [--data DIR] [--sets ahn semantickitti] [--seeds 0 1 2]

Without the labelled scans, it runs on generated towns with the AHN tiles' density.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from mlx_lattice import segmentation

DATA = Path(__file__).resolve().parents[2] / "shared/data/labelled"
SETS = {
    "towns": (None, None, {"voxel_size": 0.5}),
    "ahn": ("train.laz", "test.laz", {"voxel_size": 0.5}),
    "semantickitti": (
        "semantickitti_000700_points.npy",
        "semantickitti_000750_points.npy",
        {"ignore_labels": (0,)},
    ),
}
TOWN_DENSITY = 8.9  # 16 points a square metre, seen from above
AHN_ACCURACY, AHN_MIOU, AHN_SECONDS = 0.96, 0.90, 120
ACCURACY_LOSS = {8: 0.005, 4: 0.02}


def measure(data: Path, name: str, seed: int) -> bool:
    """Print one run's figures, and say whether they meet the targets."""
    *files, options = SETS[name]
    train, test = (
        data / file if file else segmentation.generate_scene(index, density=TOWN_DENSITY)
        for index, file in enumerate(files)
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = segmentation.TrainSettings(seed=seed, **options)
        result = segmentation.train(train, folder, settings, plots=False, progress=True)
    scores = segmentation.evaluate(result.model, test)
    print(
        f"{name}, seed {seed}: voxels of {result.model.voxel_size:g}, {result.steps} steps in "
        f"{result.seconds:.0f} s, accuracy {scores['accuracy']:.4f}, mIoU {scores['miou']:.4f}"
    )
    met = [scores["accuracy"] >= AHN_ACCURACY, scores["miou"] >= AHN_MIOU]
    met.append(result.seconds <= AHN_SECONDS)
    for bits, allowed in ACCURACY_LOSS.items():
        packed = segmentation.quantize_model(result.model, bits=bits)
        accuracy = segmentation.evaluate(packed, test)["accuracy"]
        share = packed.nbytes / result.model.nbytes
        print(f"  int{bits}: {share:.2f} of the size, accuracy {accuracy:.4f}", flush=True)
        met.append(accuracy >= scores["accuracy"] - allowed)
    return name != "ahn" or all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of labelled scans")
    parser.add_argument("--sets", nargs="+", choices=SETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    sets = args.sets or (["ahn", "semantickitti"] if args.data.is_dir() else ["towns"])
    met = [measure(args.data, name, seed) for name in sets for seed in args.seeds]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
