"""No folder uses another's private files or names. import-linter checks the order of packages."""

import ast
import sys
from collections import Counter, defaultdict
from pathlib import Path

import mlx.core as mx

from mlx_lattice import SparseTensor, nn

ROOT = Path(__file__).resolve().parents[1]
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "mlx_lattice").rglob("*.py")
}
# Python's named tuples, argparse's subparsers and PyTorch's children have no other names for these.
STANDARD = {"_replace", "_asdict", "_make", "_fields", "_SubParsersAction", "_modules"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_util"


def imported_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_private_files_and_names_are_imported_only_from_their_own_folder():
    faults = []
    for path, tree in TREES.items():
        own = path.parent.parts
        for imported in imported_paths(tree):
            parts = tuple(imported.split("."))
            is_ours = (
                parts[: len(own)] == own and not ROOT.joinpath(*parts[: len(own) + 1]).is_dir()
            )
            if any(map(is_private, parts)) and not is_ours:
                faults.append(f"{path}: {imported}")
    assert faults == []


def test_private_attributes_are_used_only_in_the_package_that_defines_them():
    defined, used = defaultdict(set), set()
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                used.add((path, node.attr))
            else:
                names = (getattr(node, field, None) for field in ("attr", "name", "id", "arg"))
                defined[path.parts[1]].update(names)
    faults = [
        f"{path}: {name}"
        for path, name in sorted(used)
        if is_private(name) and name not in defined[path.parts[1]] | STANDARD
    ]
    assert [fault for fault in faults if "mlx_internals" not in fault] == []


def test_a_cached_convolution_takes_few_python_calls(on_cpu):
    x, layer = SparseTensor(mx.array([[0, 0, 0, 0]]), mx.ones((1, 4))), nn.SubmConv3d(4, 4)
    layer(x)
    events = Counter()
    sys.setprofile(lambda frame, event, argument: events.update([event]))
    layer(x)
    sys.setprofile(None)
    assert 0 < events["call"] <= 45
