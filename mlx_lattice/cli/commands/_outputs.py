"""The option of every command that writes. Pass its value to ``_util.files.check_outputs``."""

import argparse


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--overwrite``."""
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
