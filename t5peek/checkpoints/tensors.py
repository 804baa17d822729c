"""Tensors that are read from their file on demand, one region at a time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from etils import epath

from t5peek.common.errors import UserError
from t5peek.common.storage import is_bucket_path, read_range

Region = tuple[slice, ...]  # one slice per axis, each with an explicit start and stop
ALIGNMENT_BYTES = 64  # JAX's CPU backend uses a buffer with this alignment without copying it


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """A stored array. Its methods return views and read nothing.

    Attributes:
        name: The name in the checkpoint, for messages.
        shape: The shape of the full array.
        read: Returns the values of a region.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[Region], np.ndarray]

    def rotate_axes(self, count: int = 1) -> "LazyTensor":
        """Returns a view with the first `count` axes moved to the end. For a matrix, that is the transpose."""

        def read(region: Region) -> np.ndarray:
            return np.moveaxis(self.read(region[-count:] + region[:-count]), range(count), range(-count, 0))

        return LazyTensor(self.name, self.shape[count:] + self.shape[:count], read)

    def unfold_heads(self, axis: int, d_kv: int) -> "LazyTensor":
        """Returns a view with `axis`, of size `heads * d_kv`, split into the axes `[heads, d_kv]`."""

        def unfold_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
            return (*shape[:axis], shape[axis] // d_kv, d_kv, *shape[axis + 1 :])

        def read(region: Region) -> np.ndarray:
            heads, features = region[axis : axis + 2]
            values = self.read((*region[:axis], slice(heads.start * d_kv, heads.stop * d_kv), *region[axis + 2 :]))
            leading_axes = [slice(None)] * (axis + 1)
            return values.reshape(unfold_shape(values.shape))[*leading_axes, features]

        return LazyTensor(self.name, unfold_shape(self.shape), read)

    def pad_to(self, shape: tuple[int, ...]) -> "LazyTensor":
        """Returns a view of size `shape`, with zeros appended along each axis."""

        def read(region: Region) -> np.ndarray:
            values = np.zeros([part.stop - part.start for part in region], np.float32)
            overlap = [slice(part.start, min(part.stop, size)) for part, size in zip(region, self.shape, strict=True)]
            if all(part.start < part.stop for part in overlap):
                stored_values = self.read(tuple(overlap))
                values[tuple(map(slice, stored_values.shape))] = stored_values
            return values

        return self if shape == self.shape else LazyTensor(self.name, shape, read)


def parse_float_dtype(dtype: str, tensor_name: str) -> np.dtype:
    """Returns the floating-point type named `dtype`. For another type, raises a `UserError` about `tensor_name`."""
    if dtype not in ("float64", "float32", "float16", "bfloat16"):
        raise UserError(f"{tensor_name} is stored as {dtype}. Use a model with floating-point weights.")
    return jnp.dtype(dtype)


def open_row_major_tensor(
    name: str, shape: Sequence[int], dtype: str, *, path: epath.Path, offset: int, file_size: int
) -> LazyTensor:
    """Opens an uncompressed array inside a file. It is not memory-mapped, which would double the resident memory.

    Args:
        name: The tensor's name in the checkpoint.
        shape: Its shape.
        dtype: The name of its element type.
        path: The file.
        offset: The position of its first byte in the file.
        file_size: The file's size in bytes.

    Returns:
        A tensor that reads only the rows that a region intersects.

    Raises:
        UserError: If `dtype` is not a floating-point type, or the file ends before the tensor.
    """
    element_type = parse_float_dtype(dtype, f"{name} in {path}")
    if offset + math.prod(shape) * element_type.itemsize > file_size:
        raise UserError(f"{path} is truncated: it ends before {name} does. Download or copy it again.")
    row_bytes = math.prod(shape[1:]) * element_type.itemsize

    def read(region: Region) -> np.ndarray:
        row_count = region[0].stop - region[0].start
        content = _read_bytes(path, offset + region[0].start * row_bytes, row_count * row_bytes)
        return content.view(element_type).reshape(row_count, *shape[1:])[:, *region[1:]]

    return LazyTensor(name, tuple(shape), read)


def allocate_aligned_buffer(byte_count: int) -> np.ndarray:
    """Returns `byte_count` uninitialised bytes that start at a multiple of `ALIGNMENT_BYTES`."""
    buffer = np.empty(byte_count + ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count]


def _read_bytes(path: epath.Path, start: int, length: int) -> np.ndarray:
    if is_bucket_path(path):
        return np.frombuffer(read_range(path, start, length), np.uint8)
    buffer = allocate_aligned_buffer(length)
    with Path(path).open("rb") as file:
        file.seek(start)
        if file.readinto(buffer.data) != length:
            raise EOFError("the file ends inside a tensor")
    return buffer
