"""Keeping a training step small: what its backward pass holds, and for how long.

A normalised activation is one cheap pass away from values that the backward pass holds anyway, so
it is computed again there and not kept. Neither that nor `after` changes any result.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import (
    can_see_graph,
    in_transform,
    is_differentiated,
    node_of,
    snapshot,
)
from mlx_lattice.backend.primitives.autodiff import differentiable

# Below this, an array is not worth the extra nodes in the graph.
SMALLEST_BYTES = 1 << 20
# A longer chain of residual blocks would bring all its outputs back at once.
MOST_PASSES = 3


class Recipe(NamedTuple):
    """How to compute an array again.

    Attributes:
        original: Holds that node of the graph, even if the caller's array is written to.
        compute: Gives its equal, the same node at every call.
        passes: How many kernels that takes, with the recipes that it needs; 0 if the array is kept.
    """

    original: mx.array
    compute: Callable[[], mx.array]
    passes: int


_recipes: dict[int, Recipe] = {}


def is_worth_dropping(array: mx.array) -> bool:
    return array.nbytes >= SMALLEST_BYTES and in_transform() and can_see_graph()


def is_same_node(left: mx.array, right: mx.array) -> bool:
    """False in a rule whose graph has been rebuilt, by ``mx.compile`` or ``mx.vmap``."""
    return node_of(left) == node_of(right)


def offer(array: mx.array, compute: Callable[[], mx.array], passes: int) -> None:
    """Let those who read ``array`` use ``compute`` in their gradients, while it lives."""
    key = node_of(array)
    _recipes[key] = Recipe(snapshot(array), compute, passes)
    weakref.finalize(array, _recipes.pop, key, None)


def recipe_of(array: mx.array) -> Recipe | None:
    return _recipes.get(node_of(array)) if _recipes else None


def recalled(primal: mx.array, recipe: Recipe | None) -> mx.array:
    """What a gradient rule should read in place of its ``primal``."""
    if recipe and is_same_node(primal, recipe.original):
        return recipe.compute()
    return primal


def is_being_learned(weight: mx.array) -> bool:
    """Whether ``weight`` is an argument of ``mx.grad``.

    MLX does not say which arguments it differentiates, so this is asked only beside a batch norm
    that is training. A wrong guess computes a gradient that nobody reads.
    """
    return is_differentiated(weight)


def after(array: mx.array, earlier: mx.array) -> mx.array:
    """``array``, evaluated only once ``earlier`` is. Unlike ``mx.depends`` it has every derivative.

    MLX leaves a weight's gradient for last, and with it the activation and the cotangent it reads.
    """
    return differentiable(
        lambda _, operands: operands[:1],
        (array, mx.stop_gradient(earlier)),
        vjp=lambda _, __, cotangents, ___: [cotangents[0], None],
        jvp=lambda _, operands, tangents: [
            mx.zeros_like(operands[0]) if tangents[0] is None else tangents[0]
        ],
    )[0]
