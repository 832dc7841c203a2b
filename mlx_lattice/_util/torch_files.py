"""Reading what ``torch.save`` writes, without PyTorch and without running the file's code.

Since PyTorch 1.6 the file is a zip archive of a pickle and one entry for each storage. Before, it
was five pickles followed by the storages. A tensor is a strided view of a storage.
"""

import io
import math
import mmap
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice._util.pickles import Record, read_pickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_MODULES, _DEEPEST_MODULE = 100_000, 64

# NumPy has no bfloat16, whose bits are carried as "u2".
_DTYPES = {
    f"torch.{name}": code
    for code, names in {
        "f8": "DoubleStorage",
        "f4": "FloatStorage",
        "f2": "HalfStorage",
        "i8": "LongStorage",
        "i4": "IntStorage",
        "i2": "ShortStorage",
        "i1": "CharStorage",
        "u1": "ByteStorage",
        "b1": "BoolStorage",
        "u2": "BFloat16Storage uint16",
        "u4": "uint32",
        "u8": "uint64",
    }.items()
    for name in names.split()
}
_OTHER_WIDTHS = {"ComplexDoubleStorage": 16, "ComplexFloatStorage": 8, "QInt32Storage": 4}


class _View(NamedTuple):
    key: str
    kind: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _width(self.kind)


def _kind(storage_type: Record) -> str:
    return storage_type.name.replace("torch.cuda.", "torch.")


def _width(kind: str) -> int:
    if kind in _DTYPES:
        return np.dtype(_DTYPES[kind]).itemsize
    return _OTHER_WIDTHS.get(kind.removeprefix("torch."), 1)


def _unwrapped(tensor: Record) -> Record:
    """The plain tensor inside a parameter, a subclass, or a tensor of another device."""
    for _ in range(4):
        match tensor.name.rpartition("._rebuild_")[2], tensor.args:
            case "from_type" | "from_type_v2", [Record() as function, _, tuple(args), _]:
                tensor = Record(function.name, args)
            case _, [Record() as inner, *_] if is_tensor(inner):
                tensor = inner
    return tensor


def is_tensor(value: Any) -> bool:
    """Whether something that a `TorchFile` holds is a tensor, of any kind."""
    makers = ("torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.tensor._rebuild_")
    return isinstance(value, Record) and value.name.startswith((*makers, "torch.nn.parameter."))


def is_scalar(tensor: Record) -> bool:
    match _unwrapped(tensor).args:
        case [_, _, (), (), *_]:
            return True
    return False


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < 1 << 62


def _view(name: str, tensor: Record) -> _View:
    tensor = _unwrapped(tensor)
    maker = tensor.name.rpartition("._rebuild_")[2]
    match maker, tensor.args:
        case "tensor" | "tensor_v2" | "tensor_v3", [
            ["storage", Record() as stored, str(key), _, _, *part],
            offset,
            tuple(shape),
            tuple(strides),
            *rest,
        ] if len(shape) == len(strides) <= 32 and all(map(_is_size, (offset, *shape, *strides))):
            kind = _kind(next((each for each in rest[2:3] if isinstance(each, Record)), stored))
            if any(isinstance(flags, dict) and flags for flags in rest[2:]):
                kind = "torch.negated view"
            if kind not in _DTYPES:
                raise ValueError(f"{name} is a {kind.removeprefix('torch.')}, not of real numbers")
            match part:
                case [[_, start, _]] if _is_size(start):
                    offset += start
            return _View(key, kind, offset, shape, strides)
        case "meta_tensor_no_storage", _:
            raise ValueError(f"{name} is a meta tensor, with no values")
    raise ValueError(f"{name} is not a dense tensor, but one made by {tensor.name}")


def _values(name: str, view: _View, storage: bytes, byte_order: str) -> mx.array:
    dtype = np.dtype(byte_order + _DTYPES[view.kind])
    try:
        strides = [step * dtype.itemsize for step in view.strides]
        last = view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
        if view.nbytes and last >= len(storage) // dtype.itemsize:
            raise ValueError("its storage is too short")
        offset = view.offset * dtype.itemsize if view.nbytes else 0
        values = np.ndarray(view.shape, dtype, storage, offset, strides)
        plain = values.astype(dtype.newbyteorder("="), order="C", copy=False)
        array = mx.array(plain, mx.int64) if plain.dtype == np.int64 else mx.array(plain)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{name} of shape {view.shape} is damaged: {error}") from None
    return array.view(mx.bfloat16, stream=mx.cpu) if "BFloat16" in view.kind else array


def _module_state(root: Record) -> dict[str, Any]:
    """The ``state_dict()`` of a module that was saved whole."""

    def named(module: Record, part: str) -> list[tuple[str, Any]]:
        found = module.get(part)
        return list(found.items()) if isinstance(found, Mapping) else []

    state: dict[str, Any] = {}
    pending, count = [("", root)], 0
    while pending:
        prefix, module = pending.pop()
        arrays = named(module, "_parameters") + named(module, "_buffers")
        children = named(module, "_modules")
        count += 1 + len(arrays) + len(children)
        if count > _MOST_MODULES or len(prefix) > 4096 or prefix.count(".") > _DEEPEST_MODULE:
            raise ValueError(
                f"its module has over {_MOST_MODULES:,} parts or {_DEEPEST_MODULE} levels"
            )
        match module.get("_non_persistent_buffers_set"):
            case list(names) | Record(args=[list(names)]):
                count += len(names)
                unsaved = {name for name in names if isinstance(name, str)}
            case _:
                unsaved = set()
        state |= {f"{prefix}{key}": value for key, value in arrays if key not in unsaved}
        pending += [(f"{prefix}{k}.", child) for k, child in children[::-1] if _is_module(child)]
    return state


def _is_module(value: Any) -> bool:
    return isinstance(value, Record) and "_parameters" in value and "_modules" in value


def entries_of(value: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A mapping as it is, or the state dict of a module that a `TorchFile` holds."""
    return _module_state(value) if isinstance(value, Record) and _is_module(value) else value


class TorchFile:
    """An open checkpoint. Nothing of a tensor is read until `read` asks for it.

    Attributes:
        content: What was saved, as `read_pickle` gives it.
    """

    def __init__(self, data: mmap.mmap, file: io.BufferedReader) -> None:
        # Tied weights, views and compression all make tensors larger than their file.
        self._room = 64 * len(data) + (64 << 20)
        self._byte_order = "<"
        self._storage: Callable[[str], bytes]
        self._open_zip(file) if data[:4] == b"PK\x03\x04" else self._open_legacy(data)

    def _open_zip(self, file: io.BufferedReader) -> None:
        archive = zipfile.ZipFile(file)
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}

        def read(name: str) -> bytes:
            if name not in entries:
                raise ValueError(f"it has no entry {name}")
            self._spend(entries[name].file_size)
            # PyTorch can be told to write no checksums.
            if getattr(entries[name], "CRC", None) == 0:
                del entries[name].CRC
            with archive.open(entries[name]) as entry:
                return entry.read(entries[name].file_size)

        self.content = read_pickle(io.BytesIO(read("data.pkl")))
        self._storage = lambda key: read(f"data/{key}")
        if "byteorder" in entries and read("byteorder") == b"big":
            self._byte_order = ">"

    def _open_legacy(self, data: mmap.mmap) -> None:
        if read_pickle(io.BytesIO(data[:64])) != _LEGACY_MAGIC:
            raise ValueError("torch.save did not write it")
        widths, places = {}, {}

        def persistent(id: Any) -> Any:
            match id:
                case ["module", module_class, *_]:
                    return module_class
                case ["storage", Record() as stored, str(key), *_]:
                    widths[key] = _width(_kind(stored))
            return id

        *_, self.content, keys = (read_pickle(data, persistent) for _ in range(5))
        end = data.tell()
        for key in keys if isinstance(keys, list) else ():
            if not isinstance(key, str) or key not in widths:
                raise ValueError("its list of storages is damaged")
            start = end + 8
            end = start + int.from_bytes(data[end:start], "little") * widths[key]
            places[key] = slice(start, end)
        if end > len(data):
            raise ValueError("it ends early")
        self._storage = lambda key: data[places.get(key, slice(0))]

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError("it unpacks to over 64 times its size")

    def read(self, tensors: Mapping[str, Record]) -> dict[str, mx.array]:
        """The values of some of the tensors in `content`."""
        views = {name: _view(name, tensor) for name, tensor in tensors.items()}
        self._spend(sum(view.nbytes for view in views.values()))
        by_storage = defaultdict(list)
        for name, view in views.items():
            by_storage[view.key].append(name)
        arrays: dict[str, mx.array] = {}
        for key, names in by_storage.items():
            storage = self._storage(key)
            arrays |= {n: _values(n, views[n], storage, self._byte_order) for n in names}
        mx.eval(arrays)
        return {name: arrays[name] for name in views}


@contextmanager
def opened(path: Path) -> Iterator[TorchFile]:
    """Open a checkpoint. Whatever is wrong with it raises a ``ValueError`` that names the file."""
    damage = (EOFError, OverflowError, RuntimeError, zipfile.BadZipFile, zlib.error)
    with path.open("rb") as file:
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield TorchFile(data, file)
        except (ValueError, OSError, *damage) as error:
            raise ValueError(
                f"{path} is not a readable PyTorch checkpoint: {str(error)[:300]}. Copy it again, "
                f"or save the trained model with torch.save(model.state_dict(), 'weights.pth')."
            ) from None
