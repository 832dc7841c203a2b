"""How tensors and modules are pickled. A pickle names only public paths, and carries a version.

`mlx_lattice.core.migration` opens those of version 1, which had no number.
"""

import copyreg
from typing import Any

from mlx_lattice.core.field import Cloud
from mlx_lattice.engine.identity import CoordinateMapKey, Identity, identity_held_by
from mlx_lattice.engine.layout import Handle, Layout, layout_for

__all__ = ["restore"]

VERSION = 2


def require_known(version: int) -> None:
    """Refuse a pickle from a later release."""
    if version > VERSION:
        raise ValueError(
            f"This pickle has format version {version}, and this release of mlx-lattice reads "
            f"versions up to {VERSION}; upgrade it."
        )


def restore(version: int, kind: str, *parts: Any) -> Any:
    """Rebuild a part of a pickled tensor. Pickles call this, and programs have no need to.

    Args:
        version: The version of the pickle's format.
        kind: Which part it is.
        parts: What that part is made from.
    """
    require_known(version)
    makers: dict[str, Any] = {
        "identity": Identity.of_arrays,
        "layout": layout_for,
        "handle": Handle,
        "points": Cloud,
        "key": lambda identity: identity.key,
        "bare key": CoordinateMapKey,
    }
    return makers[kind](*parts)


def _reduced(kind: str, *parts: Any) -> tuple[Any, ...]:
    return restore, (VERSION, kind, *parts)


def _reduce_identity(identity: Identity) -> tuple[Any, ...]:
    coords, active_rows = identity.registered
    count = active_rows if identity.geometry.is_padded else None
    arguments = (identity.manager, coords, identity.stride, count)
    return *_reduced("identity", *arguments), {"ancestor": identity.ancestor}


def _reduce_key(key: CoordinateMapKey) -> tuple[Any, ...]:
    if identity := identity_held_by(key):
        return _reduced("key", identity)
    return _reduced("bare key", key.id, key.stride, key.manager_id)


copyreg.pickle(Identity, _reduce_identity)
copyreg.pickle(CoordinateMapKey, _reduce_key)
copyreg.pickle(Layout, lambda x: _reduced("layout", x.identity, x.batches, x.ancestor))
copyreg.pickle(Handle, lambda handle: _reduced("handle", handle.layout))
copyreg.pickle(Cloud, lambda cloud: _reduced("points", *cloud.arguments))


class Versioned:
    """Adds the version to the pickled state of a module."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pickle_version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        require_known(vars(self).pop("pickle_version", 1))
