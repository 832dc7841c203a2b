"""Train with the default settings on real LiDAR, and score held-out scans, also when quantised.

python -m benchmarks.segmentation_accuracy [--data DIR] [--sets ahn semantickitti] [--seeds 0 1 2]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from mlx_lattice import segmentation

SETS = {
    "ahn": ("train.laz", "test.laz", {"voxel_size": 0.5}),
    "semantickitti": (
        "semantickitti_000700_points.npy",
        "semantickitti_000750_points.npy",
        {"ignore_labels": (0,)},
    ),
}
AHN_ACCURACY, AHN_MIOU, AHN_SECONDS = 0.96, 0.90, 120
ACCURACY_LOSS = {8: 0.005, 4: 0.02}


def measure(data: Path, name: str, seed: int) -> bool:
    """Print one run's figures, and say whether they meet the targets."""
    train, test, options = SETS[name]
    with tempfile.TemporaryDirectory() as folder:
        settings = segmentation.TrainSettings(seed=seed, **options)
        result = segmentation.train(data / train, folder, settings, plots=False, progress=True)
    scores = segmentation.evaluate(result.model, data / test)
    print(
        f"{name}, seed {seed}: voxels of {result.model.voxel_size:g}, {result.steps} steps in "
        f"{result.seconds:.0f} s, accuracy {scores['accuracy']:.4f}, mIoU {scores['miou']:.4f}"
    )
    met = [scores["accuracy"] >= AHN_ACCURACY, scores["miou"] >= AHN_MIOU]
    met.append(result.seconds <= AHN_SECONDS)
    for bits, allowed in ACCURACY_LOSS.items():
        packed = segmentation.quantize_model(result.model, bits=bits)
        accuracy = segmentation.evaluate(packed, data / test)["accuracy"]
        share = packed.nbytes / result.model.nbytes
        print(f"  int{bits}: {share:.2f} of the size, accuracy {accuracy:.4f}", flush=True)
        met.append(accuracy >= scores["accuracy"] - allowed)
    return name != "ahn" or all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/labelled"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    met = [measure(args.data, name, seed) for name in args.sets for seed in args.seeds]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
