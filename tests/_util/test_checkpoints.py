import json
import struct

import pytest

from mlx_lattice.convert import read_checkpoint


@pytest.mark.parametrize(("dtype", "one"), [("F8_E4M3", b"\x38"), ("F8_E5M2", b"\x3c")])
def test_the_bytes_of_8_bit_floats_are_not_taken_for_weights(tmp_path, dtype, one):
    header = json.dumps({"weight": {"dtype": dtype, "shape": [2], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + one * 2)
    with pytest.raises(ValueError, match=f"'weight' as {dtype}.*another type"):
        read_checkpoint(tmp_path / "a.safetensors")
