"""Refine cameras and points from noisy pixels, of which one in fifty is an outlier."""

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares import LM, SE3, SO3, Huber, Parameter, psjac

CAMERAS, POINTS = 8, 200


@psjac
def project(points, cameras):
    """Each row of ``cameras`` is a world-to-camera pose, a focal length and a distortion."""
    local = SE3(cameras[..., :7]).Act(points)
    plane = local[..., :2] / local[..., 2:]
    radius = mx.sum(plane**2, axis=-1, keepdims=True)
    return cameras[..., 7:8] * (1 + cameras[..., 8:] * radius) * plane


class Reprojection:
    def __init__(self, cameras, points):
        self.cameras = Parameter(cameras, sjac=True, trim_SE3_grad=True)
        self.points = Parameter(points, sjac=True)

    def __call__(self, pixels, camera_index, point_index):
        return project(self.points[point_index], self.cameras[camera_index]) - pixels


rng = np.random.default_rng(0)
points = rng.uniform(-1, 1, (POINTS, 3))
cameras = np.tile([0, 0, 4, 0, 0, 0, 1, 500, -0.05], (CAMERAS, 1))
cameras[:, 3:7] = SO3.Exp(rng.normal(size=(CAMERAS, 3)))
camera_index, point_index = np.nonzero(rng.random((CAMERAS, POINTS)) < 0.8)
pixels = np.array(project(points[point_index], cameras[camera_index]))
pixels += rng.normal(scale=0.5, size=pixels.shape)
pixels[::50] += 40

cameras[:, :3] += rng.normal(scale=0.05, size=(CAMERAS, 3))
model = Reprojection(cameras, points + rng.normal(scale=0.05, size=points.shape))
inputs = {"pixels": pixels, "camera_index": camera_index, "point_index": point_index}


def median_error():
    return np.median(np.linalg.norm(model(**inputs).numpy(), axis=1))


before = median_error()
optimizer = LM(model, kernel=Huber(delta=1.0))
for step in range(10):
    print(f"step {step + 1}: cost {optimizer.step(inputs):.1f}")
print(f"median error in pixels: {before:.3f} -> {median_error():.3f}")
