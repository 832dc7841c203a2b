"""The public functions and classes of the native packages explain each of their parameters."""

import importlib
import inspect
import pkgutil
import re

import pytest

SECTION = re.compile(r"^(Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^    \*{0,2}(\w+): \S", re.MULTILINE)


def public_modules():
    for name in ("core", "ops", "nn", "models"):
        package = importlib.import_module(f"mlx_lattice.{name}")
        yield package
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            yield importlib.import_module(found.name)


def parameters_of(value):
    """What a caller may pass. A module with no constructor of its own takes nothing."""
    names = list(inspect.signature(value).parameters)
    return [] if names == ["args", "kwargs"] else [name for name in names if name != "self"]


def methods_of(cls):
    """Ours, inherited ones included. The class describes a call that takes only its input."""
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        is_ours = (getattr(method, "__module__", None) or "").startswith("mlx_lattice")
        is_public = name[0] != "_" and name != "extra_repr"
        if is_ours and (is_public or (name == "__call__" and parameters_of(method) != ["x"])):
            yield method


def public_callables():
    found = {}
    for module in public_modules():
        for value in (getattr(module, name) for name in getattr(module, "__all__", ())):
            if inspect.isclass(value) or inspect.isfunction(value):
                for each in (value, *(methods_of(value) if inspect.isclass(value) else ())):
                    found[f"{each.__module__}.{each.__qualname__}"] = each
    return found


PUBLIC = public_callables()


def test_the_search_finds_functions_classes_and_methods():
    names = {name.rpartition(".")[2] for name in PUBLIC}
    assert {"conv3d", "SparseTensor", "SubmConv3d", "MinkUNet18", "to_quantized"} <= names


@pytest.mark.parametrize("name", sorted(PUBLIC))
def test_the_docstring_names_each_parameter(name):
    value = PUBLIC[name]
    # Not inspect.getdoc, which would take the text of a base class.
    text = inspect.cleandoc(value.__doc__ or "")
    assert text, "it has no docstring"
    sections = {title: ENTRY.findall(body) for title, body in SECTION.findall(text)}
    is_record = inspect.isclass(value) and hasattr(value, "_asdict")
    assert sections.get("Attributes" if is_record else "Args", []) == parameters_of(value)
