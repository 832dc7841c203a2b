"""Levenberg–Marquardt beside GTSAM (pose graphs) and Ceres (bundle adjustment).

Run ``python -m benchmarks.least_squares``, after ``pip install gtsam pyceres`` for the peers. The
targets: at most twice the peer's time to the same cost, and, with ``--memory``, at most 1.5 times
the memory per factor on ten copies of a problem. Reading the file is not timed. It takes
BAL or g2o files, and generates three problems if it is given none and finds none.
Pose graphs get GTSAM's errors, so that the costs compare.

``--solvers`` times the default linear solver against each by name, also on three generated problems
that would fill in. Its target is at most twice the fastest one's time. ``--memory`` also adds a
point that 3,000 cameras see to a problem, which may take at most 1.5 times the memory.

pyceres can evaluate the residuals only in Python, which flatters us. For a fair figure, build
``ceres_bal.cpp`` and pass it as ``--ceres``.
"""

import argparse
import bz2
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlx_lattice.least_squares import SE2, SE3, read_problem

DATA = Path(__file__).resolve().parents[2] / "shared" / "optim"
FILES = [DATA / "intel.g2o", DATA / "parking-garage.g2o", DATA / "problem-49-7776-pre.txt.bz2"]
MARGINS = (1e-3, 1e-5)
Trace = list[tuple[float, float]]
"""The seconds so far and the cost, after each step."""


def read_bytes(path: Path) -> bytes:
    return bz2.decompress(path.read_bytes()) if path.suffix == ".bz2" else path.read_bytes()


def read_bal(path: Path) -> list[np.ndarray]:
    """Observations, cameras and points."""
    numbers = np.array(read_bytes(path).split(), float)
    cameras, _, observations = numbers[:3].astype(int)
    tables = np.split(numbers[3:], np.cumsum([4 * observations, 9 * cameras]))
    return [table.reshape(-1, width) for table, width in zip(tables, (4, 9, 3), strict=True)]


def write_bal(path: Path, seen: np.ndarray, cameras: np.ndarray, points: np.ndarray) -> None:
    with path.open("w") as stream:
        print(len(cameras), len(points), len(seen), file=stream)
        for table in (seen, cameras, points):
            np.savetxt(stream, table, "%.17g")


def write_pose_graph(path: Path, group: Any, poses: int, edges: int, reach: int = 2) -> None:
    """Laps of a circle, in which some poses also measure one within ``reach`` of a lap earlier."""
    rng, lap, noise = np.random.default_rng(0), 100, 0.01
    kind, freedom = ("SE2", 3) if group is SE2 else ("SE3:QUAT", 6)
    motion = np.r_[1, np.zeros(freedom - 2), 2 * np.pi / lap]
    truth = group.Exp(np.arange(poses)[:, None] * motion)
    later = rng.integers(lap + 2, poses, edges - poses + 1)
    starts = np.r_[: poses - 1, (later - lap + rng.integers(-reach, reach + 1, len(later))) % poses]
    ends = np.r_[1:poses, later]
    errors = group.Exp(rng.normal(scale=noise, size=(edges, freedom)))
    measured = truth[starts].Inv() @ truth[ends] @ errors
    guess = truth @ group.Exp(rng.normal(scale=0.2, size=(poses, freedom)))
    information = np.eye(freedom)[np.triu_indices(freedom)] / noise**2
    with path.open("w") as stream:
        for vertex, pose in enumerate(guess.tolist()):
            print(f"VERTEX_{kind}", vertex, *pose, file=stream)
        for start, end, pose in zip(starts, ends, measured.tolist(), strict=True):
            print(f"EDGE_{kind}", start, end, *pose, *information, file=stream)


def write_bundle_adjustment(path: Path, cameras: int, points: int, views: int) -> None:
    """Cameras that look at a cloud from all sides, with each point in ``views`` of them."""
    camera = np.random.default_rng(1).random((points, cameras)).argsort()[:, :views].ravel()
    write_observations(path, camera, np.repeat(np.arange(points), views))


def write_video(path: Path, frames: int, landmarks: int) -> None:
    """Each point is in three frames, but for some landmarks that are in all."""
    point = np.repeat(np.arange(4 * frames), 3)
    camera = (point // 4 + np.arange(len(point)) % 3) % frames
    seen = np.indices((frames, landmarks)).reshape(2, -1)
    write_observations(path, np.r_[camera, seen[0]], np.r_[point + landmarks, seen[1]])


def write_observations(path: Path, camera: np.ndarray, point: np.ndarray) -> None:
    rng, cameras, points = np.random.default_rng(0), camera.max() + 1, point.max() + 1
    lenses = np.tile([0, 0, -5, 500, -0.05, 0], (cameras, 1))
    rig, cloud = np.c_[rng.normal(size=(cameras, 3)), lenses], rng.uniform(-1, 1, (points, 3))
    pixels = project(np.c_[rig[camera], cloud[point]].T).T + rng.normal(size=(len(point), 2))
    rig[:, :6] += rng.normal(scale=0.02, size=(cameras, 6))
    write_bal(path, np.c_[camera, point, pixels], rig, rng.normal(cloud, 0.05))


def generate(folder: Path) -> list[Path]:
    """Three problems of about the sizes of `FILES`."""
    paths = [folder / f"generated-{name}" for name in ("2d.g2o", "3d.g2o", "bal.txt")]
    write_pose_graph(paths[0], SE2, poses=1728, edges=2512)
    write_pose_graph(paths[1], SE3, poses=1661, edges=6275)
    write_bundle_adjustment(paths[2], cameras=49, points=7776, views=4)
    return paths


def generate_dense(folder: Path) -> list[Path]:
    """Three problems whose factors fill in."""
    paths = [folder / name for name in ("tangled.g2o", "all-see-all.txt", "scattered.txt")]
    write_pose_graph(paths[0], SE2, poses=1200, edges=3600, reach=600)
    write_bundle_adjustment(paths[1], cameras=100, points=400, views=100)
    write_bundle_adjustment(paths[2], cameras=400, points=8000, views=4)
    return paths


def write_copies(source: Path, target: Path, copies: int) -> None:
    """Independent copies of a problem in one file."""
    if source.suffix != ".g2o":
        seen, cameras, points = read_bal(source)
        shift = np.array([len(cameras), len(points), 0, 0])
        seen = np.vstack([seen + copy * shift for copy in range(copies)])
        write_bal(target, seen, np.tile(cameras, (copies, 1)), np.tile(points, (copies, 1)))
        return
    with target.open("w") as stream:
        for copy in range(copies):
            for tag, *fields in map(str.split, source.read_text().splitlines()):
                count = 2 if tag.startswith("EDGE") else 1
                ids = [int(field) * copies + copy for field in fields[:count]]
                print(tag, *ids, *fields[count:], file=stream)


def trace_gtsam(path: Path) -> Trace:
    import gtsam

    spatial = "VERTEX_SE3" in path.read_text()
    graph, values = gtsam.readG2o(str(path), spatial)
    first = min(values.keys())  # Held by both solvers.
    if spatial:
        graph.add(gtsam.NonlinearEqualityPose3(first, values.atPose3(first)))
    else:
        graph.add(gtsam.NonlinearEqualityPose2(first, values.atPose2(first)))
    start = time.perf_counter()
    optimizer = gtsam.LevenbergMarquardtOptimizer(graph, values)
    trace = [(0.0, optimizer.error())]
    while len(trace) < 2 or trace[-2][1] - trace[-1][1] > 1e-6 * trace[-1][1]:
        optimizer.iterate()
        trace.append((time.perf_counter() - start, optimizer.error()))
    return trace


def trace_compiled_ceres(program: Path, path: Path) -> Trace:
    run = subprocess.run([program], input=read_bytes(path), capture_output=True, check=True)
    return [(float(at), float(cost)) for at, cost in map(bytes.split, run.stdout.splitlines())]


def project(unknowns: np.ndarray) -> np.ndarray:
    """BAL's camera model on the rows [w, t, f, k1, k2, point], which may be complex."""
    axis, point = unknowns[:3], unknowns[9:]
    angle = np.sqrt((axis * axis).sum(axis=0))
    axis = axis / angle
    turn = axis[[1, 2, 0]] * point[[2, 0, 1]] - axis[[2, 0, 1]] * point[[1, 2, 0]]
    along = axis * (axis * point).sum(axis=0)
    local = along + np.cos(angle) * (point - along) + np.sin(angle) * turn + unknowns[3:6]
    plane = -local[:2] / local[2]
    radius = (plane * plane).sum(axis=0)
    return unknowns[6] * (1 + radius * (unknowns[7] + radius * unknowns[8])) * plane


def trace_pyceres(path: Path) -> Trace:
    """Ten steps, with derivatives by complex steps."""
    import pyceres

    nudges = 1e-30j * np.eye(12)

    class Reprojection(pyceres.CostFunction):
        def __init__(self, pixel: np.ndarray) -> None:
            super().__init__()
            self.set_num_residuals(2)
            self.set_parameter_block_sizes([9, 3])
            self.pixel = pixel

        def Evaluate(self, parameters: Any, residuals: Any, jacobians: Any) -> bool:
            nudged = project(np.concatenate(parameters)[:, None] + nudges)
            residuals[:] = nudged[:, 0].real - self.pixel
            if jacobians is not None:
                jacobians[0][:] = 1e30 * nudged.imag[:, :9].ravel()
                jacobians[1][:] = 1e30 * nudged.imag[:, 9:].ravel()
            return True

    seen, cameras, points = map(list, read_bal(path))
    problem = pyceres.Problem()
    costs = [Reprojection(row[2:]) for row in seen]
    for cost, row in zip(costs, seen, strict=True):
        problem.add_residual_block(cost, None, [cameras[int(row[0])], points[int(row[1])]])
    trace: Trace = []

    class Record(pyceres.IterationCallback):
        def __call__(self, step: Any) -> Any:
            if step.step_is_successful:
                trace.append((time.perf_counter() - start, step.cost))
            return pyceres.CallbackReturnType.SOLVER_CONTINUE

    options, record = pyceres.SolverOptions(), Record()
    options.linear_solver_type = pyceres.LinearSolverType.DENSE_SCHUR
    options.max_num_iterations = 10
    options.logging_type = pyceres.LoggingType.SILENT
    options.callbacks = [record]
    start = time.perf_counter()
    pyceres.solve(options, problem, pyceres.SolverSummary())
    return trace


def compare(path: Path, name: str, peer: Callable[[Path], Trace], repeats: int) -> bool:
    """Print the best times to within each margin of the cost at which the peer ends."""
    read_problem(path, convention="gtsam").solve(max_steps=1, progress=False)  # Loads SciPy.
    try:
        traces = [peer(path) for _ in range(repeats)]
    except ImportError as error:
        summary = read_problem(path, convention="gtsam").solve(progress=False)
        print(f"{path.name}: {summary.seconds:.2f} s to cost {summary.final_cost:.8g}; {error}")
        return True
    met = True
    for margin in MARGINS:
        goal = max(trace[-1][1] for trace in traces) * (1 + margin)
        theirs = min(next(at for at, cost in trace if cost <= goal) for trace in traces)
        runs = [
            read_problem(path, convention="gtsam").solve(
                target_cost=goal, tolerance=0, progress=False
            )
            for _ in range(repeats)
        ]
        ours = min(run.seconds if run.final_cost <= goal else np.inf for run in runs)
        met &= ours <= 2 * theirs
        print(
            f"{path.name:32} to cost {goal:<11.7g} ours {ours:.3f} s ({runs[0].steps} steps), "
            f"{name} {theirs:.3f} s, ratio {ours / theirs:.2f}"
        )
    return met


def compare_solvers(path: Path) -> bool:
    """Print each linear solver's time to within 0.1% of the cost at which the default ends."""
    problem = read_problem(path)
    goal = problem.solve(progress=False).final_cost * 1.001
    solvers = "auto", "schur" if problem.format == "bal" else "cholesky", "cg"
    runs = [read_problem(path).solve(solver=x, target_cost=goal, progress=False) for x in solvers]
    times = [run.seconds if run.final_cost <= goal else np.inf for run in runs]
    listed = ", ".join(f"{name} {at:.2f} s" for name, at in zip(solvers, times, strict=True))
    print(f"{path.name:32} {listed}; auto chose {runs[0].solver}")
    return times[0] <= 2 * min(times)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure_growth(path: Path) -> tuple[int, int]:
    """The factors, and by how much reading them and three steps raise this process's peak."""
    import qdldl  # noqa: F401
    import scipy.linalg  # noqa: F401

    before = peak_bytes()
    problem = read_problem(path)
    problem.solve(max_steps=3, progress=False)
    return list(problem.counts.values())[-1], peak_bytes() - before


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def compare_memory(path: Path, folder: Path) -> bool:
    large = folder / f"large{'.g2o' if path.suffix == '.g2o' else '.txt'}"
    # A child starts from its parent's peak, so the parent stays small.
    in_new_process(write_copies, path, large, 10)
    per_factor = []
    for file in (path, large):
        factors, grown = in_new_process(measure_growth, file)
        per_factor.append(grown / factors)
        print(f"{path.name:32} {factors:7} factors {grown / 2**20:6.0f} MiB", end=" ")
        print(f"{per_factor[-1] / 1024:.1f} KiB each")
    return per_factor[1] <= 1.5 * per_factor[0]


def compare_crowded(folder: Path) -> bool:
    grown = []
    for landmarks in (0, 1):
        in_new_process(write_video, folder / "video.txt", 3000, landmarks)
        grown.append(in_new_process(measure_growth, folder / "video.txt")[1] / 2**20)
    print(f"3,000 cameras: {grown[0]:.0f} MiB, and {grown[1]:.0f} MiB with a point that all see")
    return grown[1] <= 1.5 * grown[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="measure memory in place of time")
    parser.add_argument("--solvers", action="store_true", help="compare our linear solvers")
    parser.add_argument("--ceres", type=Path, metavar="PROGRAM", help="ceres_bal.cpp, compiled")
    args = parser.parse_args()
    met = []
    with tempfile.TemporaryDirectory() as folder:
        files = args.files or FILES
        if not args.files and not DATA.is_dir():
            files = in_new_process(generate, Path(folder))
        if args.memory:
            met.append(compare_crowded(Path(folder)))
        elif args.solvers:
            files = [*files, *generate_dense(Path(folder))]
        for path in files:
            if args.memory:
                met.append(compare_memory(path, Path(folder)))
            elif args.solvers:
                met.append(compare_solvers(path))
            elif path.suffix == ".g2o":
                met.append(compare(path, "GTSAM", trace_gtsam, args.repeats))
            elif args.ceres:
                peer = partial(trace_compiled_ceres, args.ceres.resolve())
                met.append(compare(path, "Ceres", peer, args.repeats))
            else:
                met.append(compare(path, "pyceres (Python residuals)", trace_pyceres, 1))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
