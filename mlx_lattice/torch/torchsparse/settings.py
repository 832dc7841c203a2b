"""``torchsparse.backends``: the switches of TorchSparse's CUDA kernels. They have no effect."""

from typing import Any

__all__ = ["allow_fp16", "allow_tf32", "benchmark", "hash_rsv_ratio"]

allow_fp16, allow_tf32, benchmark, hash_rsv_ratio = True, False, False, 2


def tune(*args: Any, **kwargs: Any) -> None:
    """Do nothing. TorchSparse chooses among its CUDA kernels here."""
