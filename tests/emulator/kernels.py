import mlx.core as mx
import numpy as np

from metal.emulator import emulated
from mlx_lattice.backend.metal.launch import launch

PREAMBLE = "const uint i = thread_position_in_grid.x;\n"


def launch_body(
    body,
    x=None,
    *,
    header="",
    threads=64,
    group=64,
    size=None,
    dtype=mx.float32,
    atomic=False,
    **options,
):
    """Launch `body`, which sees the input `x`, the output `y` and its thread's position `i`."""
    kernel = mx.fast.metal_kernel(
        "probe", ["x"], ["y"], PREAMBLE + body, header=header + "\n", atomic_outputs=atomic
    )
    (y,) = launch(
        kernel,
        inputs=[mx.arange(64, dtype=mx.float32) if x is None else x],
        grid=(threads, 1, 1),
        threadgroup=(group, 1, 1),
        output_shapes=[(size or threads,)],
        output_dtypes=[dtype],
        **options,
    )
    return y


def run(body, x=None, *, order="shuffled", seed=0, checked=True, **options):
    with emulated(checked=checked, order=order, seed=seed, at_once=True):
        y = launch_body(body, x, **options)
    return np.array(y.astype(mx.float32) if y.dtype == mx.bfloat16 else y)
