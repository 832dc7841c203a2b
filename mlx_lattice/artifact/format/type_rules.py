"""What each operation demands of its shapes and element types, once their kinds are right."""

from collections.abc import Callable, Iterator

from mlx_lattice.artifact.format import dialect
from mlx_lattice.artifact.format.syntax import Operation, TensorType, Type

Faults = Iterator[str]
_FLOATS = ("f16", "f32")


def _tensor(
    role: str, found: Type, shape: tuple[int | None, ...], elements: tuple[str, ...] = ()
) -> Faults:
    """``None`` in ``shape`` matches any size, and no ``elements`` any element type."""
    assert isinstance(found, TensorType)
    fits = len(found.shape) == len(shape) and all(
        want in (None, size) for want, size in zip(shape, found.shape, strict=True)
    )
    if not fits or (elements and found.element not in elements):
        expected = " or ".join(str(TensorType(shape, each)) for each in elements or [found.element])
        yield f"{role} must be of rank {len(shape)}, shaped like {expected}; got {found}"


def _matrix(role: str, found: Type, elements: tuple[str, ...] = ()) -> Faults:
    return _tensor(role, found, (None, None), elements)


def _same_dtype(**types: Type) -> Faults:
    if len({each.element for each in types.values()}) > 1:
        found = ", ".join(f"{role} {each.element}" for role, each in types.items())
        yield f"{' and '.join(types)} must have the same dtype; got {found}"


def _same_rows(**types: Type) -> Faults:
    rows = {
        role: each.shape[0]
        for role, each in types.items()
        if isinstance(each, TensorType) and each.shape and each.shape[0] is not None
    }
    if len(set(rows.values())) > 1:
        yield f"{' and '.join(rows)} must have the same row count; got {list(rows.values())}"


def _weight(op: Operation) -> Faults:
    family = op.result_types[0].kind
    layout, packing = op.attributes["layout"].value, op.attributes["packing"].value
    if layout != dialect.LAYOUTS[family]:
        yield f"a {family} weight must have layout {dialect.LAYOUTS[family]}; got {layout}"
    if packing["kind"] != "dense" and family not in ("conv3d", "linear"):
        yield f"a {family} weight must have dense packing; only conv3d and linear may be packed"


def _make(op: Operation) -> Faults:
    coords, features, active = op.operand_types
    yield from _tensor("coords", coords, (None, 4), ("i32",))
    yield from _matrix("features", features)
    yield from _tensor("active", active, (1,), ("i32",))
    yield from _same_dtype(features=features, result=op.result_types[0])
    yield from _same_rows(coords=coords, features=features)


def _decompose(op: Operation) -> Faults:
    coords, _, active = op.result_types
    if (coords.element, active.element) != ("i32", "i32"):
        yield f"the coords and active results must be i32 tensors; got {coords} and {active}"


def _with_features(op: Operation) -> Faults:
    yield from _matrix("features", op.operand_types[1])
    yield from _same_dtype(features=op.operand_types[1], result=op.result_types[0])


def _keeps_dtype(op: Operation) -> Faults:
    return _same_dtype(input=op.operand_types[0], result=op.result_types[0])


def _cat(op: Operation) -> Faults:
    return _same_dtype(lhs=op.operand_types[0], rhs=op.operand_types[1], result=op.result_types[0])


def _global_pool(op: Operation) -> Faults:
    yield from _matrix("the result", op.result_types[0])
    yield from _keeps_dtype(op)


def _points(op: Operation) -> Faults:
    points, features, batch_indices, active = op.operand_types
    yield from _tensor("points", points, (None, 3), _FLOATS)
    yield from _tensor("batch_indices", batch_indices, (None,), ("i32",))
    yield from _tensor("active_rows", active, (1,), ("i32",))
    yield from _same_dtype(features=features, result=op.result_types[0])


def _voxelize(op: Operation) -> Faults:
    points, features, batch_indices, _ = op.operand_types
    yield from _points(op)
    yield from _matrix("features", features, _FLOATS)
    yield from _same_rows(points=points, features=features, batch_indices=batch_indices)


def _devoxelize(op: Operation) -> Faults:
    yield from _points(op)
    yield from _matrix("the result", op.result_types[0])


def _rowwise(op: Operation, elements: tuple[str, ...] = ()) -> Faults:
    yield from _matrix("the input", op.operand_types[0], elements)
    yield from _matrix("the result", op.result_types[0], elements)
    yield from _keeps_dtype(op)


def _embedding(op: Operation) -> Faults:
    yield from _tensor("indices", op.operand_types[0], (None,), ("i32",))
    yield from _matrix("the result", op.result_types[0], _FLOATS)


TYPE_RULES: dict[str, Callable[[Operation], Faults]] = {
    "weight": _weight,
    "sparse.make": _make,
    "sparse.decompose": _decompose,
    "sparse.with_features": _with_features,
    "sparse.reindex": _keeps_dtype,
    "sparse.cat": _cat,
    "global_pool": _global_pool,
    "voxelize": _voxelize,
    "devoxelize": _devoxelize,
    "embedding_lookup": _embedding,
    **dict.fromkeys(("linear", "activation", "batch_norm", "layer_norm", "rms_norm"), _rowwise),
    **dict.fromkeys(("elementwise", "softmax"), lambda op: _rowwise(op, _FLOATS)),
}
