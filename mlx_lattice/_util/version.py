"""The release number; pyproject.toml reads it from here."""

__version__ = "1.1.0"
