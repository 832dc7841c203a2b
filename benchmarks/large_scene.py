"""Label generated LAZ files of 2M and 20M points, and compare their time and peak memory.

python -m benchmarks.large_scene [--points 2e6 20e6] [--model DIR] [--folder DIR]
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np

from mlx_lattice import segmentation

MAX_RSS_BYTES = 2e9
# Ten times the points may take twelve times as long.
MAX_TIME_PER_POINT_RATIO = 1.2
TOWN_METRES = 100


def write_survey(path: Path, count: int) -> None:
    """A square of generated towns, written a town at a time."""
    towns = [segmentation.generate_scene(seed, size=TOWN_METRES) for seed in range(8)]
    side = math.ceil(math.sqrt(count / np.mean([len(town) for town in towns])))
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.scales, header.offsets = [0.001] * 3, [500_000, 5_000_000, 0]
    rng, index = np.random.default_rng(0), 0
    with laspy.open(path, "w", header=header) as writer:
        while count:
            town = towns[rng.integers(len(towns))].select(slice(count))
            points = laspy.ScaleAwarePointRecord.zeros(len(town), header=header)
            corner = header.offsets + np.array([*divmod(index, side), 0]) * TOWN_METRES
            points.x, points.y, points.z = (town.xyz + corner).T
            points.intensity, points.classification = town.fields["intensity"], town.fields["label"]
            writer.write_points(points)
            count, index = count - len(town), index + 1


def run_command(*arguments: object) -> dict:
    """Run the tool in a process of its own; add its time and peak memory to its result."""
    command = [sys.executable, "-m", "mlx_lattice", *map(str, arguments), "--json"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return json.loads(output) | {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "rss": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=float, nargs=2, default=[2e6, 20e6])
    parser.add_argument("--model", help="a model folder (default: a small one, trained briefly)")
    parser.add_argument("--folder", type=Path, help="keep the generated files here, for reuse")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = args.folder or Path(scratch), args.model or Path(scratch, "model")
        folder.mkdir(parents=True, exist_ok=True)
        if not args.model:
            write_survey(folder / "train.laz", 200_000)
            flags = ("--voxel-size", 0.5, "--steps", 60, "--no-plots")
            run_command("train", folder / "train.laz", "--out", model, *flags)
        runs = []
        for count in map(int, args.points):
            survey = folder / f"survey-{count}.laz"
            if not survey.exists():
                write_survey(survey, count)
            run = run_command("segment", model, survey, "--out", Path(scratch, f"{count}.laz"))
            print(
                f"{count:>12,} points {run['tiles']:>4} tiles {run['seconds']:>7.1f} s "
                f"{run['cpu_seconds']:>7.1f} s of CPU  peak RSS {run['rss'] / 1e9:.2f} GB  "
                f"accuracy {run['accuracy']:.3f}"
            )
            runs.append(run)
    small, large = runs
    limit = MAX_TIME_PER_POINT_RATIO * large["points"] / small["points"]
    ratio, cpu_ratio = (large[key] / small[key] for key in ("seconds", "cpu_seconds"))
    print(f"time ratio {ratio:.1f} (CPU time {cpu_ratio:.1f}), target at most {limit:.1f}")
    print(f"peak RSS {large['rss'] / 1e9:.2f} GB, target under {MAX_RSS_BYTES / 1e9:.0f} GB")
    return int(ratio > limit or large["rss"] >= MAX_RSS_BYTES)


if __name__ == "__main__":
    sys.exit(main())
