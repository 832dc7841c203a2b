from pathlib import Path

import mlx.core as mx

import metal
from mlx_lattice.backend.metal.launch import launch


def test_offsets_do_not_wrap_at_32_bits(shaders):
    kernel = mx.fast.metal_kernel(
        name="far_offset",
        input_names=["place"],
        output_names=["out"],
        header=Path(metal.__file__).with_name("common.h").read_text(encoding="utf-8"),
        source="out[thread_position_in_grid.x] = offset_of(place[0], place[1], place[2]);",
    )
    (offset,) = launch(
        kernel,
        inputs=[mx.array([2**31 - 1, 256, 255])],
        template=[],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        output_shapes=[(1,)],
        output_dtypes=[mx.int64],
    )
    assert offset.item() == 2**39 - 1
