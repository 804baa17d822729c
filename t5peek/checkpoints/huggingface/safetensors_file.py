"""Locates the tensors of a `.safetensors` file. The safetensors library needs a local file, which it memory-maps."""

import json

from etils import epath

from t5peek.checkpoints.tensors import LazyTensor, open_row_major_tensor
from t5peek.common.storage import read_range

_DTYPE_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LENGTH_BYTES = 8  # the file starts with the length of its JSON header
_MAX_HEADER_BYTES = 100_000_000  # the format's limit


def list_tensors(path: epath.Path) -> list[LazyTensor]:
    """Returns the tensors in the file `path`."""
    file_size = path.stat().length
    header_bytes = int.from_bytes(read_range(path, 0, _LENGTH_BYTES), "little")
    if header_bytes > min(file_size, _MAX_HEADER_BYTES):
        raise ValueError("incomplete safetensors header")
    header = json.loads(read_range(path, _LENGTH_BYTES, header_bytes))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        dtype = _DTYPE_NAMES.get(entry["dtype"], entry["dtype"])
        offset = _LENGTH_BYTES + header_bytes + entry["data_offsets"][0]
        shape = entry["shape"]
        tensors.append(open_row_major_tensor(name, shape, dtype, path=path, offset=offset, file_size=file_size))
    return tensors
