"""Label one generated survey in several formats, and compare each peak memory with the limit.

python -m benchmarks.large_files [--points 5e6] [--memory 600] [--files survey.csv ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.large_scene import run_command, write_survey
from benchmarks.process import in_fresh_process
from mlx_lattice import io

FILES = ("survey.laz", "survey.csv", "binary.ply", "ascii.ply")


def write_ascii_ply(source: Path, path: Path, count: int) -> None:
    properties = ["double x", "double y", "double z", "ushort intensity", "uchar classification"]
    header = ["ply", "format ascii 1.0", f"element vertex {count}"]
    with path.open("w") as file:
        print(*header, *(f"property {p}" for p in properties), "end_header", sep="\n", file=file)
        for piece in io.iter_points(source, 50_000):
            columns = [piece.xyz, piece.fields["intensity"], piece.fields["classification"]]
            np.savetxt(file, np.column_stack(columns), "%.3f %.3f %.3f %d %d")


def write_files(place: str, names: list[str], count: int) -> None:
    """The survey as LAZ and as text, and from that text under each of the other names."""
    folder = Path(place)
    if not (folder / "ascii.ply").exists():
        write_survey(folder / "train.laz", 100_000)
        write_survey(folder / "survey.laz", count)
        write_ascii_ply(folder / "survey.laz", folder / "ascii.ply", count)
    for path in (folder / name for name in names if not (folder / name).exists()):
        io.write_predictions(folder / "ascii.ply", path, np.zeros(count, np.uint8), field="mark")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=float, default=5e6)
    parser.add_argument("--memory", type=int, default=600, help="the limit, in MB")
    parser.add_argument("--files", nargs="+", default=FILES)
    parser.add_argument("--folder", type=Path, help="keep the generated files here, for reuse")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, shares = args.folder or Path(scratch), []
        folder.mkdir(parents=True, exist_ok=True)
        # A child starts with its parent's peak memory, so the parent must stay small.
        in_fresh_process(__spec__.name, "write_files", str(folder), args.files, int(args.points))
        if not (model := folder / "model").exists():
            flags = ("--voxel-size", 1, "--steps", 10, "--model-size", "tiny", "--no-plots")
            features = ("--features", "ones", "height", "intensity")
            run_command("train", folder / "train.laz", "--out", model, *flags, *features)
        for name in args.files:
            out = Path(scratch, f"labelled-{name}")
            run = run_command(
                "segment", model, folder / name, "--out", out, "--memory", args.memory
            )
            out.unlink()
            shares.append(run["rss"] / (args.memory * 1e6))
            print(
                f"{name:<12} {(folder / name).stat().st_size / 1e6:>6.0f} MB  "
                f"{run['cpu_seconds']:>6.1f} s of CPU  peak RSS {run['rss'] / 1e6:.0f} MB, "
                f"{shares[-1]:.2f} of the limit"
            )
    return int(max(shares) > 1)


if __name__ == "__main__":
    sys.exit(main())
