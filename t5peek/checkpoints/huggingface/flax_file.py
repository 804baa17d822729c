"""Locates the tensors of a Flax `.msgpack` file by seeking. Flax's own reader holds the file in memory twice."""

from collections.abc import Callable, Iterator
from typing import IO, Any

from etils import epath
from msgpack import Unpacker

from t5peek.checkpoints.files import wrap_read_errors
from t5peek.checkpoints.tensors import LazyTensor, open_row_major_tensor

# The size of the length field after each marker byte of msgpack's ext 8/16/32 and bin 8/16/32 types.
_EXT_LENGTH_BYTES = {b"\xc7": 1, b"\xc8": 2, b"\xc9": 4}
_BIN_LENGTH_BYTES = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}


def list_tensors(path: epath.Path) -> list[LazyTensor]:
    """Returns the arrays in the file `path`. An array's name is its path in the tree, joined by dots."""
    file_size = path.stat().length

    def iterate_subtree(file: IO[bytes], keys: tuple[str, ...]) -> Iterator[LazyTensor]:
        start = file.tell()
        length_bytes = _EXT_LENGTH_BYTES.get(file.read(1))
        if length_bytes is None:
            file.seek(start)
            for _ in range(_parse_next(file, Unpacker.read_map_header)):
                yield from iterate_subtree(file, (*keys, _parse_next(file, Unpacker.unpack)))
            return
        name = ".".join(keys)
        with wrap_read_errors(f"{name} in {path}"):  # an array is an ext value that contains [shape, dtype, bytes]
            file.read(length_bytes + 1)
            _parse_next(file, Unpacker.read_array_header)
            shape = _parse_next(file, Unpacker.unpack)
            dtype = _parse_next(file, Unpacker.unpack)
            byte_count = int.from_bytes(file.read(_BIN_LENGTH_BYTES[file.read(1)]), "big")
        offset = file.tell()
        yield open_row_major_tensor(name, shape, dtype, path=path, offset=offset, file_size=file_size)
        file.seek(offset + byte_count)

    with path.open("rb") as file:
        return list(iterate_subtree(file, ()))


def _parse_next(file: IO[bytes], parse: Callable[[Unpacker], Any]) -> Any:
    """Parses one item and seeks to its end, undoing the unpacker's read-ahead."""
    start = file.tell()
    unpacker = Unpacker(file, read_size=256)
    item = parse(unpacker)
    file.seek(start + unpacker.tell())
    return item
