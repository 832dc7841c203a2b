// Ceres with a compiled cost function, for `python -m benchmarks.least_squares --ceres PROGRAM`.
// Reads a BAL problem on stdin, and prints the seconds so far and the cost after each step.
//
//   c++ -O3 -std=c++17 -DNDEBUG -DGLOG_USE_GLOG_EXPORT benchmarks/ceres_bal.cpp -o ceres_bal \
//       -I$PREFIX/include -I$PREFIX/include/eigen3 -L$PREFIX/lib -Wl,-rpath,$PREFIX/lib -lceres -lglog

#include <ceres/ceres.h>
#include <ceres/rotation.h>

#include <cstdio>
#include <iostream>
#include <thread>
#include <vector>

struct Observation {
  int camera_index, point_index;
  double u, v;

  template <typename T>
  bool operator()(const T* camera, const T* point, T* residual) const {
    T local[3];
    ceres::AngleAxisRotatePoint(camera, point, local);
    const T depth = -(local[2] + camera[5]);
    const T x = (local[0] + camera[3]) / depth, y = (local[1] + camera[4]) / depth;
    const T radius = x * x + y * y;
    const T scale = camera[6] * (1.0 + radius * (camera[7] + radius * camera[8]));
    residual[0] = scale * x - u;
    residual[1] = scale * y - v;
    return true;
  }
};

int main() {
  size_t camera_count, point_count, observation_count;
  std::cin >> camera_count >> point_count >> observation_count;
  std::vector<Observation> observations(observation_count);
  std::vector<double> cameras(9 * camera_count), points(3 * point_count);
  for (auto& each : observations) std::cin >> each.camera_index >> each.point_index >> each.u >> each.v;
  for (double& value : cameras) std::cin >> value;
  for (double& value : points) std::cin >> value;

  ceres::Problem problem;
  for (const auto& each : observations) {
    problem.AddResidualBlock(
        new ceres::AutoDiffCostFunction<Observation, 2, 9, 3>(new Observation(each)), nullptr,
        &cameras[9 * each.camera_index], &points[3 * each.point_index]);
  }
  ceres::Solver::Options options;
  options.linear_solver_type = ceres::DENSE_SCHUR;
  options.num_threads = std::thread::hardware_concurrency();
  ceres::Solver::Summary summary;
  ceres::Solve(options, &problem, &summary);
  for (const auto& step : summary.iterations) {
    if (step.step_is_successful) std::printf("%.6f %.17g\n", step.cumulative_time_in_seconds, step.cost);
  }
}
