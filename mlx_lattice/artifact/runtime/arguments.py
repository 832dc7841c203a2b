"""Matching a call's arguments to a plan's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice.artifact.format.dialect import SPARSE_PARTS, SPARSE_ROLES
from mlx_lattice.artifact.plan import PlanArgument
from mlx_lattice.core import QuantizedWeight, SparseTensor

# What one value of a call stands for: a single input, or the three of a sparse tensor.
Parameter = tuple[PlanArgument, ...]


def component_names(name: str) -> list[str]:
    """The names of the three inputs that make up the sparse input ``name``."""
    return [f"{name}_{part}" for part in SPARSE_PARTS]


def _is_sparse(argument: PlanArgument) -> bool:
    return argument.type.startswith("!lattice.sparse_tensor")


def _logical_name(triple: Sequence[PlanArgument]) -> str | None:
    if tuple(argument.role for argument in triple) != SPARSE_ROLES:
        return None
    names = [argument.abi_name for argument in triple]
    if tuple(names) == SPARSE_PARTS:
        return "input"
    name = names[0].removesuffix("_coords")
    return name if name and names == component_names(name) else None


def sparse_parameters(arguments: Sequence[PlanArgument]) -> list[tuple[str, Parameter]]:
    """The inputs in order, with each role triple as one parameter under its logical name."""
    parameters: list[tuple[str, Parameter]] = []
    index = 0
    while index < len(arguments):
        name = _logical_name(arguments[index : index + 3])
        parameter = tuple(arguments[index : index + (3 if name else 1)])
        parameters.append((name or parameter[0].abi_name, parameter))
        index += len(parameter)
    return parameters


def _shorthand_error(detail: str) -> ValueError:
    return ValueError(
        f"SparseTensor shorthand requires three consecutive inputs with roles "
        f"{', '.join(SPARSE_ROLES)} and names {', '.join(component_names('NAME'))}; {detail}. "
        "Pass arrays, with physical coordinates."
    )


def _mixture_error(name: str) -> ValueError:
    return ValueError(
        f"a SparseTensor argument cannot be combined with component arrays ({name}); give every "
        "sparse input as a SparseTensor, or every one as three arrays."
    )


def bind(
    arguments: Sequence[PlanArgument], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[Parameter, Any]]:
    """Pair each parameter with its array or sparse tensor."""
    given = [*args, *kwargs.values()]
    for value in given:
        if not isinstance(value, mx.array | SparseTensor | QuantizedWeight):
            raise TypeError(
                f"artifact inputs must be mx.array or SparseTensor; got {type(value).__name__}."
            )
    parameters = [(argument.abi_name, (argument,)) for argument in arguments]
    if any(isinstance(value, SparseTensor) for value in given):
        return _match(_shorthand_parameters(arguments, kwargs), args, kwargs)
    return _match(parameters, args, kwargs)


def _shorthand_parameters(
    arguments: Sequence[PlanArgument], kwargs: Mapping[str, Any]
) -> list[tuple[str, Parameter]]:
    parameters = sparse_parameters(arguments)
    components = [each.abi_name for _, group in parameters if len(group) > 1 for each in group]
    if not components and not any(map(_is_sparse, arguments)):
        found = ", ".join(f"{argument.abi_name} ({argument.role})" for argument in arguments)
        raise _shorthand_error(f"this artifact has {found}")
    if mixed := [name for name in components if name in kwargs]:
        raise _mixture_error(", ".join(mixed))
    return parameters


def _match(
    parameters: Sequence[tuple[str, Parameter]], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[Parameter, Any]]:
    takes = f"This artifact takes {', '.join(name for name, _ in parameters) or 'no input'}."
    if len(args) > len(parameters):
        raise ValueError(f"too many positional artifact inputs: got {len(args)}. {takes}")
    unused = dict(kwargs)
    bound, faults = [], []
    for index, (name, parameter) in enumerate(parameters):
        value = args[index] if index < len(args) else unused.pop(name, None)
        if value is None:
            faults.append(f"missing artifact input: {name}")
        elif _is_sparse(parameter[0]):
            if not isinstance(value, SparseTensor):
                raise ValueError(f"artifact input {name} is declared sparse; pass a SparseTensor.")
        elif isinstance(value, SparseTensor) and len(parameter) == 1:
            raise _shorthand_error(f"{name} is a single array")
        elif not isinstance(value, SparseTensor) and len(parameter) > 1:
            raise _mixture_error(name)
        elif isinstance(value, QuantizedWeight) and "!lattice.weight" not in parameter[0].type:
            raise TypeError(f"artifact inputs that are not weights must be mx.array; see {name}.")
        bound.append((parameter, value))
    if unused:
        faults.append(f"unexpected artifact inputs: {', '.join(sorted(unused))}")
    if faults:
        raise ValueError(f"{'; '.join(faults)}. {takes}")
    return bound
