"""Locates the tensors of a `pytorch_model.bin`, without PyTorch and without running code from the file."""

import collections
import math
import pickle
import struct
import zipfile
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from etils import epath

from t5peek.checkpoints.tensors import LazyTensor, open_row_major_tensor, parse_float_dtype
from t5peek.common.errors import UserError
from t5peek.common.storage import read_range

_DTYPE_NAMES = {"double": "float64", "float": "float32", "half": "float16"}  # bfloat16 keeps its name
_ZIP_HEADER = struct.Struct("<26xHH")  # a local file header ends with the lengths of the name and the extra field
_LEGACY_COUNT_BYTES = 8


class _Storage(NamedTuple):
    key: str
    dtype: str
    itemsize: int
    element_count: int


class _View(NamedTuple):
    storage: _Storage
    element_offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _LayoutUnpickler(pickle.Unpickler):
    """Resolves the few globals of a state dict to inert descriptions, and imports nothing that the file names."""

    def __init__(self, file: IO[bytes], path: epath.Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name.endswith("Storage"):
                element_type = name.removesuffix("Storage").lower()
                return _DTYPE_NAMES.get(element_type, element_type)
        raise UserError(f"{self._path} contains more than weights ({module}.{name}). Save the model as safetensors.")

    def persistent_load(self, persistent_id: Any) -> _Storage:
        _, dtype, key, _, element_count, *_ = persistent_id
        itemsize = parse_float_dtype(dtype, f"A tensor in {self._path}").itemsize
        return self.storages.setdefault(key, _Storage(key, dtype, itemsize, element_count))


def list_tensors(path: epath.Path) -> list[LazyTensor]:
    """Returns the tensors of the state dict in `path`, which has the zip layout or the legacy layout."""
    read_layout = _read_zip_layout if read_range(path, 0, 2) == b"PK" else _read_legacy_layout
    with path.open("rb") as file:
        views, storage_offsets = read_layout(file, path)

    file_size = path.stat().length
    tensors = []
    for name, (storage, element_offset, shape, strides) in views.items():
        # Models converted from TensorFlow kept their kernels in column-major order.
        is_transposed = len(shape) == 2 and not _is_row_major(shape, strides)
        if is_transposed:
            shape = shape[::-1]
            strides = strides[::-1]
        if not _is_row_major(shape, strides) or not 0 <= element_offset <= storage.element_count - math.prod(shape):
            raise UserError(f"{name} in {path} is a strided view. Save the model as safetensors.")
        offset = storage_offsets[storage.key] + element_offset * storage.itemsize
        tensor = open_row_major_tensor(name, shape, storage.dtype, path=path, offset=offset, file_size=file_size)
        tensors.append(tensor.rotate_axes() if is_transposed else tensor)
    return tensors


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _read_zip_layout(file: IO[bytes], path: epath.Path) -> tuple[dict[str, _View], dict[str, int]]:
    """The archive has `<root>/data.pkl`, and each storage uncompressed in `<root>/data/<key>`."""
    with zipfile.ZipFile(file) as archive:
        root = PurePosixPath(archive.namelist()[0]).parts[0]
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise UserError(f"{path} is big-endian. Save the model as safetensors.")
        with archive.open(f"{root}/data.pkl") as pickle_file:
            unpickler = _LayoutUnpickler(pickle_file, path)
            views = unpickler.load()
        entries = {key: archive.getinfo(f"{root}/data/{key}") for key in unpickler.storages}

    storage_offsets = {}
    for key, entry in entries.items():
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UserError(f"{path} was compressed after PyTorch wrote it. Save the model as safetensors.")
        lengths = _ZIP_HEADER.unpack(read_range(path, entry.header_offset, _ZIP_HEADER.size))
        storage_offsets[key] = entry.header_offset + _ZIP_HEADER.size + sum(lengths)
    return views, storage_offsets


def _read_legacy_layout(file: IO[bytes], path: epath.Path) -> tuple[dict[str, _View], dict[str, int]]:
    """Before PyTorch 1.6: three header pickles, the state dict, the storage keys, then each storage after its count."""
    unpicklers = [_LayoutUnpickler(file, path) for _ in range(5)]
    *_, views, keys = [unpickler.load() for unpickler in unpicklers]
    storage_offsets = {}
    position = file.tell()
    for key in keys:
        storage = unpicklers[3].storages[key]
        storage_offsets[key] = position + _LEGACY_COUNT_BYTES
        position = storage_offsets[key] + storage.element_count * storage.itemsize
    return views, storage_offsets
