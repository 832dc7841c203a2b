"""Close the loops of a drifting trajectory: two laps of a circle, with the first pose held."""

import numpy as np

from mlx_lattice.least_squares import SE3, Parameter, cat, psjac, solve

LAP, NOISE = 50, 0.02
rng = np.random.default_rng(0)
truth = SE3.Exp(np.arange(2 * LAP)[:, None] * [1, 0, 0.01, 0, 0, 2 * np.pi / LAP])

# Each pose measures the next one, and the one a lap later.
edges = np.array([(i, i + 1) for i in range(2 * LAP - 1)] + [(i, i + LAP) for i in range(LAP)])
errors = SE3.Exp(rng.normal(scale=NOISE, size=(len(edges), 6)))
measured = truth[edges[:, 0]].Inv() @ truth[edges[:, 1]] @ errors

odometry = [truth[:1].numpy()]
for i in range(2 * LAP - 1):
    odometry.append((SE3(odometry[-1]) @ measured[i]).numpy())


@psjac
def between(a, b, measured):
    return (measured.Inv() @ a.Inv() @ b).Log()


class PoseGraph:
    def __init__(self, nodes):
        self.first = SE3(nodes[:1])
        self.rest = Parameter(SE3(nodes[1:]), sjac=True)

    def __call__(self, edges, measured):
        poses = cat([self.first, self.rest])
        return between(poses[edges[:, 0]], poses[edges[:, 1]], measured)

    def drift(self):
        return np.linalg.norm(self.rest.numpy()[:, :3] - truth.numpy()[1:, :3], axis=1).mean()


graph = PoseGraph(np.vstack(odometry))
before = graph.drift()
summary = solve(graph, (edges, measured), weight=np.eye(6) / NOISE**2)
print(f"{summary.reason} after {summary.steps} steps at cost {summary.final_cost:.1f}")
print(f"mean position error: {before:.3f} -> {graph.drift():.3f}")
