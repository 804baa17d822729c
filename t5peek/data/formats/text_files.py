"""Opens text files, gzipped or not, in UTF-8, UTF-16 or Windows-1252."""

import contextlib
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

import charset_normalizer
from etils import epath

from t5peek.common.errors import UserError

DEMO_DIRECTORY = epath.Path(__file__).parent.parent / "demo"
MAX_FILE_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 2**24
MAX_LINES = 2_000_000  # more than a spreadsheet's row count, since some programs save the empty rows

_SAMPLE_BYTES = 2**20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference; UTF-16 needs a byte order mark
# Windows-1252 decodes almost any bytes. These indicate another script's code page, or UTF-8 with an invalid byte.
_IMPLAUSIBLE_WINDOWS_1252 = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{8}|[\xc2\xc3][\xa1-\xbf]|\xe2\x80")
_ENCODING_REMEDY = 'Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'


def get_extension(path: epath.Path) -> str:
    """Returns the lower-case extension of `path` that precedes any `.gz`."""
    return epath.Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_decompressed(path: epath.Path) -> Iterator[Any]:
    """Yields a binary file of the decompressed content of `path`. I/O errors in the block become `UserError`."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Check the path, and that the file is complete.") from error


@contextlib.contextmanager
def open_text(path: epath.Path, *, is_streamed: bool = False) -> Iterator[TextIO]:
    """Yields the decoded content of `path` as a seekable file with universal newlines.

    Args:
        path: A text file, gzipped or not.
        is_streamed: Allows any size. The start of the file then determines the encoding.

    Raises:
        UserError: The file is unreadable, in another encoding, or over `MAX_FILE_BYTES`.
    """
    with open_decompressed(path) as file:
        content = file.read(_SAMPLE_BYTES if is_streamed else MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES and not is_streamed:
            raise build_size_error(path)
        if is_streamed:
            file.seek(0)
        if is_streamed and len(content) == _SAMPLE_BYTES:
            # Ends the sample at a character boundary in both UTF-8 and UTF-16.
            content = content[: next((end for end in range(len(content), 0, -2) if content[end - 1] < 0x80), 0)]
        try:
            yield io.TextIOWrapper(file if is_streamed else io.BytesIO(content), _detect_encoding(content, path))
        except UnicodeError as error:
            raise UserError(f"{path} mixes encodings: {error}. {_ENCODING_REMEDY}") from error


def read_text(path: epath.Path) -> str:
    """Returns the text of `path`, as `open_text` decodes it, without the byte order marks of concatenated files."""
    with open_text(path) as file:
        return file.read().replace("\n\ufeff", "\n")


def build_size_error(path: epath.Path) -> UserError:
    """Returns the error for a file whose decompressed content exceeds `MAX_FILE_BYTES`."""
    return UserError(
        f"{path} holds more than {MAX_FILE_BYTES >> 20} MiB when decompressed. Split it, or drop unused columns."
    )


def _detect_encoding(content: bytes, path: epath.Path) -> str:
    if content[:2].count(0) == 1:
        raise UserError(f"{path} is binary, or UTF-16 without a byte order mark. {_ENCODING_REMEDY}")
    # The library's own ranking and threshold read about 1% of short UTF-8 files in German as Windows-1252.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    encodings = [encoding for match in matches for encoding in match.could_be_from_charset]
    encoding = min(encodings, key=_ENCODINGS.index, default=None)
    if encoding is None or (encoding == "cp1252" and _IMPLAUSIBLE_WINDOWS_1252.search(content)):
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text, or mixes them. {_ENCODING_REMEDY}")
    return "utf-8-sig" if encoding == "utf_8" else encoding
