"""One module a command. These are not for import by programs."""

__all__: list[str] = []
