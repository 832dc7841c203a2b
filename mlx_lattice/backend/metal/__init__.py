"""The Metal route: the host side of the shaders in the repository's ``metal`` folder."""
