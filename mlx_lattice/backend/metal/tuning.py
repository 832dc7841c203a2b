"""The tiles that ``mlx-lattice bench --tune`` found fastest, in one file per GPU and release."""

import functools
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlx_lattice._util.files import write_text
from mlx_lattice._util.version import __version__
from mlx_lattice.backend.metal.device import cache_folder, device_name

# Version 1 has the three sizes of tiles that are no longer among the candidates.
FORMAT_VERSION = 2

Tiles = dict[str, tuple[int, ...]]


def tiles_path() -> Path:
    """Where this GPU's choices are kept. The file may not exist."""
    return _path_of(device_name())


def stored_tiles() -> Tiles:
    """This GPU's choices by case name, read once per process; empty if it was never tuned."""
    return _stored_for(device_name())


def store_tiles(tiles: Mapping[str, Sequence[int]]) -> Path:
    """Replace this GPU's choices, and return the file that holds them."""
    contents = {
        "format_version": FORMAT_VERSION,
        "device": device_name(),
        "release": __version__,
        "tiles": {case: list(tile) for case, tile in tiles.items()},
    }
    path = tiles_path()
    write_text(path, json.dumps(contents, indent=2) + "\n")
    _stored_for.cache_clear()
    return path


def read_tiles(path: Path) -> Tiles:
    """The choices in a file that `store_tiles` wrote."""
    try:
        contents = json.loads(path.read_bytes())
        version = contents["format_version"]
        if version <= FORMAT_VERSION:
            return {case: tuple(tile) for case, tile in contents["tiles"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not a file of tuned tiles ({error!r})") from None
    raise ValueError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}"
    )


def _path_of(device: str) -> Path:
    slug = re.sub(r"\W+", "-", device.lower())
    return cache_folder() / "tiles" / f"{slug}-{__version__}.json"


@functools.cache
def _stored_for(device: str) -> Tiles:
    try:
        return read_tiles(_path_of(device))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        warnings.warn(
            f"{error}. The default tiles are used; delete the file or run "
            f"`mlx-lattice bench --tune` again.",
            RuntimeWarning,
            stacklevel=2,
        )
        return {}
