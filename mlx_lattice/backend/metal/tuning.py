"""Tile choices tuned on this device."""


def stored_tiles() -> dict[str, tuple[int, ...]]:
    return {}
