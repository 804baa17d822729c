"""Streams the rows of Parquet files."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from t5peek.common.errors import UserError
from t5peek.data.formats import text_files

_MAX_BATCH_ROWS = 1024
_MAX_COMPRESSION_RATIO = 100
_MAX_MEAN_LIST_ITEMS = 20_000  # of a row; each may repeat a large dictionary value
_MAX_MEAN_NUMBERS = 32  # a column with more in each row holds token ids or embeddings, and is not read


def iterate_parquet_items(
    path: epath.Path, check_row_count: Callable[[int], None], *, is_streamed: bool = False
) -> Iterator[tuple[object, str]]:
    """Yields each row as a dictionary, with its origin, and decodes only the rows that the caller consumes.

    Args:
        path: A Parquet file.
        check_row_count: Is called with the file's row count before any row is decoded.
        is_streamed: Allows the decoded rows to exceed `MAX_FILE_BYTES` in total.

    Raises:
        UserError: The file is invalid or too large.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    row_number = 0
    byte_count = 0
    with text_files.open_decompressed(path) as file:
        try:
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            check_row_count(table.metadata.num_rows)
            class_names = _read_class_names(table.schema_arrow.metadata or {})
            for group_index in range(table.num_row_groups):
                columns, batch_size = _plan_row_group(table, group_index, path)
                _check_repeated_list_items(file, table.metadata, group_index, path)
                for batch in table.iter_batches(batch_size, [group_index], columns, use_threads=False):
                    byte_count = sum(map(_count_decoded_bytes, batch.columns)) + (0 if is_streamed else byte_count)
                    if byte_count > text_files.MAX_FILE_BYTES:
                        raise text_files.build_size_error(path)
                    values = []
                    for name, column in zip(batch.schema.names, batch.columns, strict=True):
                        if column.type == pa.float32():  # 1.1, not 1.100000023841858
                            column = column.cast(pa.string()).cast(pa.float64())
                        items = column.to_pylist()
                        values.append(_name_classes(items, class_names[name]) if name in class_names else items)
                    names = batch.schema.names
                    for row in zip(*values, strict=True):
                        row_number += 1
                        yield dict(zip(names, row, strict=True)), f"{path}, row {row_number}"
        except UserError:
            raise
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise UserError(f"{path} is not a readable Parquet file ({error!s:.200}). Save it again.") from error


def _plan_row_group(table: Any, group_index: int, path: epath.Path) -> tuple[list[str], int]:
    """Returns the columns to read, and a batch size that bounds memory even if every row repeats the largest value."""
    group = table.metadata.row_group(group_index)
    chunks = [group.column(index) for index in range(group.num_columns)]
    skipped_names = {
        chunk.path_in_schema.split(".")[0]
        for chunk in chunks
        if chunk.physical_type != "BYTE_ARRAY" and chunk.num_values > _MAX_MEAN_NUMBERS * max(group.num_rows, 1000)
    }
    chunks = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] not in skipped_names]
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    list_item_count = sum(chunk.num_values - group.num_rows for chunk in chunks)
    compressed_size = sum(chunk.total_compressed_size for chunk in chunks)
    is_too_large = size + 8 * list_item_count > max(text_files.MAX_FILE_BYTES, _MAX_COMPRESSION_RATIO * compressed_size)
    if is_too_large or list_item_count > _MAX_MEAN_LIST_ITEMS * group.num_rows:
        raise text_files.build_size_error(path)
    batch_size = min(max(text_files.MAX_FILE_BYTES // max(size, 1), 1), _MAX_BATCH_ROWS)
    return [name for name in table.schema_arrow.names if name not in skipped_names], batch_size


def _check_repeated_list_items(file: Any, metadata: Any, group_index: int, path: epath.Path) -> None:
    """Raises `UserError` if a list column repeats its dictionary's values beyond `MAX_FILE_BYTES` in one batch.

    No batch size bounds this, since one row may hold all the repeats. Only their indices are decoded here.
    """
    import pyarrow.parquet as pq

    group = metadata.row_group(group_index)
    for index in range(group.num_columns):
        chunk = group.column(index)
        has_dictionary = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        if not has_dictionary or not metadata.schema.column(index).max_repetition_level:
            continue
        table = pq.ParquetFile(
            file, metadata=metadata, read_dictionary=[chunk.path_in_schema], buffer_size=2**20, pre_buffer=False
        )
        dictionary_size = 0
        for batch in table.reader.iter_batches(_MAX_BATCH_ROWS, [group_index], [index], use_threads=False):
            if _count_decoded_bytes(batch.column(0)) - batch.nbytes > text_files.MAX_FILE_BYTES:
                raise text_files.build_size_error(path)
            size = sum(len(getattr(leaf, "dictionary", ())) for leaf in _list_leaves(batch.column(0)))
            if 0 < dictionary_size < size:  # the writer's dictionary was full, and it stored the other values in full
                break
            dictionary_size = size


def _list_leaves(array: Any) -> list[Any]:
    """Returns the arrays of scalars within the lists, maps and structs of `array`."""
    import pyarrow as pa

    if not pa.types.is_nested(array.type):
        return [array]
    children = array.flatten() if pa.types.is_struct(array.type) else [array.values]
    return [leaf for child in children for leaf in _list_leaves(child)]


def _count_decoded_bytes(array: Any) -> int:
    """Returns the size of `array` with each dictionary index replaced by its value."""
    import pyarrow as pa
    import pyarrow.compute as pc

    byte_count = array.nbytes
    for leaf in _list_leaves(array):
        if pa.types.is_dictionary(leaf.type):
            lengths = pc.call_function("binary_length", [leaf.dictionary])
            byte_count += (lengths.take(leaf.indices).sum().as_py() or 0) - leaf.dictionary.nbytes
    return byte_count


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face's `datasets` stores a `ClassLabel` as an integer, and its names in the metadata."""
    class_names = {}
    match json.loads(metadata.get(b"huggingface", b"{}")):
        case {"info": {"features": dict(features)}}:
            for column, feature in features.items():
                match feature:
                    case {"names": list(names)} | {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                        class_names[column] = dict(enumerate(names))
    return class_names


def _name_classes(value: Any, names: dict[int, str]) -> Any:
    if isinstance(value, list):
        return [_name_classes(item, names) for item in value]
    return names.get(value) if isinstance(value, int) else value  # -1 means unlabelled
