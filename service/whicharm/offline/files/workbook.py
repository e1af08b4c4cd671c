"""Reads a sheet of a workbook as the lines of a CSV file."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from whicharm.offline.files import names
from whicharm.problems import bad_file

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def sheet_lines(path: Path, sheet: str | None) -> Iterator[str]:
    """Returns the lines of the named sheet, or of the only visible one that holds data."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            name = _pick_sheet(path, book, sheet)
            rows = _sheet(book, name).to_python(skip_empty_area=False)
    except CalamineError as error:
        complaint = f"it cannot be read as a workbook ({error}). Save it again, or as CSV."
        raise bad_file(path, complaint) from None
    text = io.StringIO(newline="")
    csv.writer(text).writerows(map(_text, row) for row in rows)
    text.seek(0)
    return text


def _pick_sheet(path: Path, book: CalamineWorkbook, typed: str | None) -> str:
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if typed is not None:
        if (name := names.find_name(typed, [each.name for each in sheets])) is None:
            raise bad_file(path, f"it has no sheet {typed!r}, only {names.listed(book.sheet_names)}.")
        return name
    shown = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
    filled = shown if len(shown) == 1 else [name for name in shown if _sheet(book, name).height]
    if len(filled) > 1:
        # A sheet of notes has no numbers.
        filled = [name for name in filled if _has_numbers(_sheet(book, name))] or filled
    if len(filled) > 1:
        raise bad_file(path, f"it has the sheets {names.listed(filled)}. Name one with --sheet.")
    if not filled:
        raise bad_file(path, "the file is empty.")
    return filled[0]


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    return book.get_sheet_by_name(name, load_merged_cells=False)


def _has_numbers(sheet: CalamineSheet) -> bool:
    return any(isinstance(cell, int | float) for row in sheet.iter_rows() for cell in row)


def _text(cell: object) -> str:
    # A workbook stores the id or variant 7 as 7.0.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
