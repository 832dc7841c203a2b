"""Refusing work that cannot fit, before anything is allocated."""

import functools
import os

from mlx_lattice.core.types import INT32_MAX


@functools.cache
def _machine_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_fits(what: str, entries: int, entry_bytes: int, remedy: str) -> None:
    """Refuse an array with more entries than int32 numbers, or more bytes than the machine has."""
    needed = entries * entry_bytes
    if entries > INT32_MAX or needed > _machine_bytes():
        raise ValueError(
            f"{what} is too large: {entries:,} entries need {needed / 2**30:,.1f} GiB, and the "
            f"limits are {INT32_MAX:,} entries and this machine's {_machine_bytes() / 2**30:.0f} "
            f"GiB of memory; {remedy}."
        )
