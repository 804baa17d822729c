"""Reads TensorFlow's checkpoint files, from a disk or a bucket: `PREFIX.index` and `PREFIX.data-N-of-M`.

The index is a LevelDB table whose values are the messages of TensorFlow's `tensor_bundle.proto`.
"""

import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from google.protobuf import empty_pb2, unknown_fields

from t5peek.checkpoints.tensors import LazyTensor, Region, parse_float_dtype
from t5peek.common.storage import read_range

_FOOTER_BYTES = 48
_TABLE_MAGIC = 0xDB4775248B80FB57
_DTYPES = {1: "float32", 2: "float64", 14: "bfloat16", 19: "float16"}
# Field numbers in BundleHeaderProto, BundleEntryProto, TensorShapeProto and TensorShapeProto.Dim.
_SHARD_COUNT = 1
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM = range(1, 7)
_DIMENSIONS = 2
_DIMENSION_SIZE = 1


def list_tensors(index_path: epath.Path) -> list[LazyTensor]:
    """Returns every variable that the index file `index_path` lists, sorted by name."""
    entries = dict(_iterate_table(index_path.read_bytes()))
    shard_count = dict(_parse_message(entries.pop(b"")))[_SHARD_COUNT]
    tensors = []
    for key, message in entries.items():
        name = key.decode(errors="replace")
        entry = dict(_parse_message(message))
        dimensions = [value for field, value in _parse_message(entry.get(_SHAPE, b"")) if field == _DIMENSIONS]
        shape = tuple(dict(_parse_message(dimension)).get(_DIMENSION_SIZE, 0) for dimension in dimensions)
        data_path = index_path.with_suffix(f".data-{entry.get(_SHARD, 0):05d}-of-{shard_count:05d}")
        tensors.append(LazyTensor(name, shape, functools.partial(_read_tensor, data_path, name, entry, shape)))
    return tensors


def _read_tensor(
    path: epath.Path, name: str, entry: dict[int, Any], shape: tuple[int, ...], region: Region
) -> np.ndarray:
    """Reads the full tensor, because its checksum covers all of it."""
    dtype = parse_float_dtype(_DTYPES.get(entry[_DTYPE], f"TensorFlow dtype {entry[_DTYPE]}"), f"{name} in {path}")
    content = read_range(path, entry.get(_OFFSET, 0), entry.get(_SIZE, 0))
    _verify_checksum(content, entry.get(_CHECKSUM, 0))
    return np.frombuffer(content, dtype).reshape(shape)[region]


def _verify_checksum(content: bytes, masked_checksum: int) -> None:
    """LevelDB stores a CRC-32C rotated by 15 bits and offset by a constant."""
    import google_crc32c

    checksum = google_crc32c.value(content)
    if ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32 != masked_checksum:
        raise ValueError("CRC-32C mismatch")


def _parse_message(message: bytes) -> list[tuple[int, Any]]:
    """Returns each field's number and raw value, which needs no schema."""
    fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]


def _iterate_table(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    if int.from_bytes(table[-8:], "little") != _TABLE_MAGIC:
        raise ValueError("no LevelDB table footer")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    for _ in range(2):  # the offset and size of the metaindex block, which is unused
        _read_varint(footer)
    for _, handle in _iterate_block(table, footer):
        yield from _iterate_block(table, io.BytesIO(handle))


def _iterate_block(table: bytes, handle: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    """Each key is stored as the length of the prefix that it shares with the previous key, and the remainder."""
    offset = _read_varint(handle)
    end = offset + _read_varint(handle)
    _verify_checksum(table[offset : end + 1], int.from_bytes(table[end + 1 : end + 5], "little"))
    block = table[offset:end]
    if table[end]:  # Snappy compression, whose stream starts with the decompressed size
        import pyarrow

        block = pyarrow.decompress(block, _read_varint(io.BytesIO(block)), codec="snappy", asbytes=True)
    entries_end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    stream = io.BytesIO(block)
    key = b""
    while stream.tell() < entries_end:
        shared_length, suffix_length, value_length = (_read_varint(stream) for _ in range(3))
        key = key[:shared_length] + stream.read(suffix_length)
        yield key, stream.read(value_length)


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("varint longer than 64 bits")
