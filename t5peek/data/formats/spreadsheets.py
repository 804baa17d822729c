"""Reads the rows of Excel workbooks."""

import contextlib
import functools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from etils import epath

from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.data.formats import text_files
from t5peek.data.formats.delimited import Row
from t5peek.data.formats.values import format_scalar

_MAX_COMPRESSION_RATIO = 100  # workbooks have 5 to 30
_UNCHECKED_BYTES = 2**23  # up to this size, any ratio is accepted
_MAX_CELLS = 20_000_000  # with the empty ones to the left of a value


@contextlib.contextmanager
def open_sheets(path: epath.Path) -> Iterator[dict[str, Iterator[Row]]]:
    """Yields the rows of each visible sheet, by title. A formula has its last computed value, and is never evaluated.

    Raises:
        UserError: `path` is not a valid workbook, or is too large when decompressed.
    """
    import openpyxl

    with text_files.open_decompressed(path) as file:
        with _wrap_errors(path), warnings.catch_warnings(action="ignore"):  # about styles and extensions
            members = zipfile.ZipFile(file).infolist()
            size = sum(member.file_size for member in members)  # zipfile reads no more than these declared sizes
            if size > text_files.MAX_FILE_BYTES:
                raise text_files.build_size_error(path)
            if size > max(_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * sum(member.compress_size for member in members)):
                raise UserError(
                    f"{path} expands over {_MAX_COMPRESSION_RATIO} times when decompressed. Save it as CSV."
                )
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)

        @functools.cache
        def load_formulas() -> Any:
            with warnings.catch_warnings(action="ignore"):
                return openpyxl.load_workbook(file, read_only=True, keep_links=False)

        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        yield {sheet.title: _iterate_rows(sheet, load_formulas, path) for sheet in sheets}


@contextlib.contextmanager
def _wrap_errors(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # openpyxl has no common base class for the errors of a damaged file
        raise UserError(
            f"{path} is not a readable Excel workbook ({error!s:.200}). Save it again as .xlsx, without a password."
        ) from error


def _iterate_rows(sheet: Any, load_formulas: Callable[[], Any], path: epath.Path) -> Iterator[Row]:
    from openpyxl.cell.read_only import EMPTY_CELL

    def iterate_formula_rows() -> Iterator[Any]:
        formula_sheet = load_formulas()[sheet.title]
        formula_sheet.reset_dimensions()
        yield from formula_sheet.iter_rows()

    # openpyxl reads either values or formulas. The second reader advances only to rows with a stored, empty cell.
    formula_rows = iterate_formula_rows()
    formula_row_number = 0
    has_warned = False
    sheet.reset_dimensions()  # some programs declare fewer rows than they write
    cell_count = 0
    with _wrap_errors(path):
        for row_number, cells in enumerate(sheet.iter_rows(), 1):
            cell_count += len(cells)
            if cell_count > _MAX_CELLS or row_number > text_files.MAX_LINES:
                raise UserError(f"{path} has over {_MAX_CELLS:,} cells or {text_files.MAX_LINES:,} rows. Split it.")
            indices = [
                index
                for index, cell in enumerate(cells)
                if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n"
            ]
            if indices and not has_warned:
                formula_cells = next(islice(formula_rows, row_number - formula_row_number - 1, None))
                formula_row_number = row_number
                if formulas := [formula_cells[index] for index in indices if formula_cells[index].data_type == "f"]:
                    has_warned = True
                    warn_about_input(
                        f"{path}, sheet {sheet.title!r} has formulas without a stored value, first in "
                        f"{formulas[0].coordinate}. They are read as empty cells. Save it in a spreadsheet program."
                    )
            yield Row(row_number, ["" if cell.value is None else _format_cell(cell) for cell in cells])


def _format_cell(cell: Any) -> str:
    if cell.data_type == "e":  # such as #N/A, which is no value
        return ""
    if cell.data_type == "n" and cell.number_format.endswith("%"):
        factor = 1 if cell.number_format.endswith(r"\%") else 100  # an escaped sign is only text
        return f"{factor * cell.value:.12g}%"
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):  # such as the postcode 02134
        return str(cell.value).zfill(len(cell.number_format))
    if isinstance(cell.value, float):
        return f"{cell.value:.15g}"  # Excel's precision, in which 0.1 + 0.2 is 0.3
    return format_scalar(cell.value).replace("_x000D_", "").strip()  # Excel's escape for a carriage return
