"""Work that the library saves, counted: results alone would not show that a saving is lost."""

import mlx.core as mx
import numpy as np
import pytest
import qdldl
import scipy.linalg
import scipy.sparse
import threadpoolctl

from mlx_lattice import backend
from mlx_lattice.least_squares import (
    LM,
    PCG,
    SE3,
    Parameter,
    bsr,
    cat,
    differentiation,
    jacobian,
    psjac,
    read_problem,
)
from mlx_lattice.least_squares.lie import groups
from mlx_lattice.least_squares.solvers import cg, direct, gram, information
from mlx_lattice.least_squares.tracking import pullback


@pytest.fixture
def calls(monkeypatch):
    """``calls(owner, name)`` is a list that gains the arguments of each later call."""

    def watch(owner, name):
        seen, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.append(a) or original(*a, **k))
        return seen

    return watch


def chain(length):
    """A model with a tridiagonal matrix, and no minimum that a few steps could reach."""
    table, rows = Parameter(np.zeros((length, 1))), np.arange(length - 1)
    return lambda: psjac(lambda a, b: mx.exp(a + b))(table[rows], table[rows + 1])


def test_eight_steps_prepare_once_and_test_the_rows_four_times(calls):
    once = [calls(direct, "Factorization"), calls(qdldl, "Solver")]
    once += [calls(information, "_square_roots")]
    tests, matrices = calls(pullback, "_require_scaling"), calls(scipy.sparse, "csc_matrix")
    optimizer = LM(chain(100), weight=2.0)
    optimizer.step()
    matrices.clear()
    for _ in range(7):
        optimizer.step()
    assert [len(each) for each in (*once, tests, matrices)] == [1, 1, 1, 4, 0]


def test_a_small_dense_matrix_goes_to_lapack_on_one_thread(monkeypatch):
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
    threads, factorize = [], scipy.linalg.cho_factor

    def watched(*args, **kwargs):
        threads.append({pool["num_threads"] for pool in pools.info()})
        return factorize(*args, **kwargs)

    monkeypatch.setattr(scipy.linalg, "cho_factor", watched)
    with pools.limit(limits=2):
        LM(chain(3)).step()
    assert len(threads) == 1 and threads[0] <= {1}


def test_block_products_come_in_batches_that_fit_the_cache(calls):
    gathers = calls(gram, "_gather")
    LM(chain(3000)).step()
    copied = [len(chosen) for _, chosen in gathers if not isinstance(chosen, slice)]
    assert max(copied) <= 1024 and len(copied) < len(gathers) < 100


def test_one_busy_block_does_not_pad_the_others_to_its_length(calls):
    table, rows = Parameter(np.zeros((100, 1))), np.r_[:100, np.zeros(400, int)]
    gathers = calls(gram, "_gather")
    LM(lambda: table[rows] - 1).step()
    assert sum(len(blocks[chosen]) for blocks, chosen in gathers) < 3 * len(rows)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float64])
def test_conjugate_gradients_iterate_on_the_cameras_alone(samples, calls, dtype):
    problem, solves = (
        read_problem(samples / "cameras.txt", dtype),
        calls(cg, "_conjugate_gradients"),
    )
    sums = calls(backend, "segment_reduce")
    problem.solve(solver="cg", max_steps=1, progress=False)
    assert len(solves[0][2]) == 9 * problem.counts["cameras"]
    assert bool(sums) == (dtype == mx.float32)


def test_the_preconditioner_solves_independent_blocks_at_once():
    table, scales = Parameter(np.zeros((3, 2))), np.arange(1.0, 7).reshape(3, 2)
    assert LM(lambda: scales * table - 1, PCG(maxiter=1)).step() < 1e-6


def test_conjugate_gradients_wait_for_the_device_every_eighth_iteration(calls):
    scales, waits = mx.arange(1.0, 1001)[:, None] ** 2, calls(mx, "eval")
    cg._conjugate_gradients(scales.__mul__, mx.array, mx.ones((1000, 1)), PCG(0, maxiter=24))
    assert len(waits) == 3


def test_one_reverse_pass_serves_each_function_on_the_way_to_a_wanted_parameter(calls):
    table, other = Parameter(np.ones((5, 3))), Parameter(np.ones((5, 3)))
    value = table
    for _ in range(4):
        value = value + value
    passes, tests = calls(mx, "vjp"), calls(pullback, "_require_scaling")
    seeds = calls(differentiation, "identity_seed")
    (J,) = jacobian(value - 2 * other, [table])
    assert (len(passes), len(seeds), tests) == (5, 1, [])
    np.testing.assert_array_equal(J.to_dense(), 16 * np.eye(15))


def test_blocks_that_arrive_in_order_are_not_sorted(calls):
    table, sorts = Parameter(np.ones((3, 2))), calls(bsr, "take")
    jacobian(table[[2, 0, 2]], [table])
    assert not sorts


def test_long_runs_of_a_joined_table_are_sliced(calls):
    table, gathers = Parameter(np.ones((600, 1))), calls(differentiation, "take")
    jacobian(cat([np.ones((1, 1)), table])[np.r_[1:301, 0, 301:601]], [table])
    assert [len(chosen) for _, chosen in gathers] == [1]


def test_a_chain_of_lie_operations_splits_its_input_once(calls):
    a, splits = SE3(np.eye(7)[6:]), calls(groups, "unstack")
    (a.Inv() @ a @ a.Inv()).Log()
    assert len(splits) == 1


def test_a_pose_graph_file_starts_with_little_damping(samples, calls):
    optimizers = calls(LM, "_advance")
    read_problem(samples / "planar.g2o").solve(max_steps=1, progress=False)
    assert optimizers[0][0].damping < 1e-6
