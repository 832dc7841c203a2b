"""The public names, signatures and command flags.

``python -m tests.public_api`` adds new ones to the snapshot. It refuses while one is lost.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import mlx_lattice
from mlx_lattice._util.files import write_text
from mlx_lattice.cli import build_parser

SNAPSHOT = Path(__file__).with_name("fixtures") / "public_api.jsonl"
_MARKS = {"KEYWORD_ONLY": ":", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}


def _parameters(function):
    """Such as ``["x", "bias=None", ":stride=1"]``, where a colon marks keyword-only."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    described = []
    for parameter in parameters:
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        default = "=…" if " at 0x" in default else default
        described.append(_MARKS.get(parameter.kind.name, "") + parameter.name + default)
    return described


def _members(cls, skipped):
    """The public attributes of a class, but for those that it has from a class in ``skipped``."""
    inherited = {base for parent in cls.__mro__[1:] if parent in skipped for base in parent.__mro__}
    ours = [b for b in cls.__mro__ if b.__module__.startswith("mlx_lattice") and b not in inherited]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names):
        if not name.startswith("_") or name == "__call__":
            member = getattr(cls, name, None)
            yield name, _parameters(member) if inspect.isroutine(member) else []


def _modules():
    yield mlx_lattice
    for found in pkgutil.walk_packages(mlx_lattice.__path__, "mlx_lattice."):
        # The names inside mlx_lattice.torch are the other libraries', and need PyTorch.
        if not any(part in found.name for part in ("._", ".backend", ".torch.")):
            yield importlib.import_module(found.name)


def current(*, brief=False):
    """Each public path and its parameters. ``brief`` lists an inherited member once."""
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in _modules()
        for name in getattr(module, "__all__", ())
    }
    classes = {value for value in exported.values() if inspect.isclass(value)}
    surface, seen = {}, set()
    for path, value in exported.items():
        is_class = inspect.isclass(value)
        surface[path] = _parameters(value) if is_class or inspect.isfunction(value) else []
        if is_class and not (brief and value in seen):
            seen.add(value)
            bases = [base for base in value.__mro__[1:] if base in classes]
            for base in bases[: 1 if brief else None]:
                surface[f"{path} is a {base.__name__}"] = []
            for member, parameters in _members(value, bases if brief else ()):
                surface[f"{path}.{member}"] = parameters
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        arguments = [action for action in parser._actions if not action.option_strings]
        surface[f"mlx-lattice {command}"] = [a.dest + "=" * (not a.required) for a in arguments]
        for action in parser._actions:
            for flag in action.option_strings:
                surface[f"mlx-lattice {command} {flag}"] = [f":{c}=" for c in action.choices or ()]
    return surface


def stored():
    return dict(map(json.loads, SNAPSHOT.read_text(encoding="utf-8").splitlines()))


def breaks(old, new):
    """Whether some call that fits the parameters ``old`` no longer fits ``new``."""
    # A parameter may gain a default.
    required = {p for p in old if "=" not in p}
    new = [name if (name := p.partition("=")[0]) in required else p for p in new]
    positional = [[p for p in side if p[0] not in ":*"] for side in (old, new)]
    kept = {p.lstrip(":") for p in new}
    added = kept - {p.lstrip(":") for p in old}
    return (
        positional[1][: len(positional[0])] != positional[0]
        or any(p.lstrip(":") not in kept for p in old)
        or any("=" not in p and p[0] != "*" for p in added)
    )


def lost(old, new):
    return [name for name in old if name not in new or breaks(old[name], new[name])]


if __name__ == "__main__":
    surface = current(brief=True)
    missing = lost(stored(), current()) if SNAPSHOT.exists() else []
    if missing:
        sys.exit("Released programs rely on these, so restore them: " + ", ".join(missing))
    lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in sorted(surface.items()))
    write_text(SNAPSHOT, "".join(lines))
