"""Reads what python-calamine does not report about an .xlsx workbook: its loaded size and its number formats."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from xml.etree import ElementTree

from norglm.errors import UserError

MAX_UNPACKED_BYTES = 1_000_000_000
MAX_TEXT_BYTES = 500_000_000
"""Maximum size of the shared strings, counted once for each cell that refers to one, since calamine copies them."""

NumberFormats = dict[tuple[int, int], str]
"""Format codes by zero-based row and column index."""

# ECMA-376 part 1, 18.8.30. The currency formats depend on the locale.
_BUILTIN_FORMATS = {"9": "0%", "10": "0.00%"} | dict.fromkeys(["5", "6", "7", "8", "42", "44"], "0 ¤")


def scan_workbook(archive: zipfile.ZipFile) -> dict[str, NumberFormats]:
    """Return the formats that add text to a number, by sheet name. Reject a workbook that is over a size limit."""
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise UserError(f"the workbook is over {MAX_UNPACKED_BYTES:,} bytes unpacked. Save it as CSV.")
    if "xl/workbook.bin" in archive.namelist():
        raise UserError("the workbook is in the .xlsb format. Save it as .xlsx or CSV.")
    if "xl/workbook.xml" not in archive.namelist():
        return {}
    string_sizes = [
        len("".join(item.itertext()).encode()) for item in _iterate_elements(archive, "xl/sharedStrings.xml", "si")
    ]
    style_formats = _read_style_formats(archive)
    formats: dict[str, NumberFormats] = {}
    text_bytes = 0
    for sheet_name, path in _read_sheet_paths(archive).items():
        formats[sheet_name] = {}
        for row_index, column_index, cell in _iterate_cells(archive, path):
            if cell.get("t") == "s" and (string_index := cell.findtext("{*}v")):
                text_bytes += string_sizes[int(string_index)]
                if text_bytes > MAX_TEXT_BYTES:
                    raise UserError(
                        f"the workbook's cells contain over {MAX_TEXT_BYTES:,} bytes of text. Save it as CSV."
                    )
            elif code := style_formats.get(cell.get("s", "0")):
                formats[sheet_name][row_index, column_index] = code
    return formats


def format_number(value: float, code: str) -> str | None:
    """Return `value` as a percentage or with leading zeros, or None if `code` is another format."""
    if percentage := re.fullmatch(r"0(?:\.(0+))?(\s?%)", code):
        return f"{_round_half_up(100 * value, len(percentage[1] or '')):f}{percentage[2]}"
    return f"{_round_half_up(value, 0):0{len(code)}f}" if re.fullmatch("0+", code) else None


def _round_half_up(value: float, decimal_count: int) -> Decimal:
    """Round as Excel does. Python's formatting rounds 12.5 to 12."""
    return Decimal(f"{value:.15g}").quantize(Decimal(10) ** -decimal_count, ROUND_HALF_UP, Context(prec=400))


def _iterate_elements(archive: zipfile.ZipFile, path: str, tag: str) -> Iterator[ElementTree.Element]:
    if path in archive.namelist():
        with archive.open(path) as stream:
            for _, element in ElementTree.iterparse(stream):
                if element.tag.rpartition("}")[2] == tag:
                    yield element
                    element.clear()


def _iterate_cells(archive: zipfile.ZipFile, path: str) -> Iterator[tuple[int, int, ElementTree.Element]]:
    """Yield each cell with its row and column index. Without an `r` attribute, it follows the previous one."""
    row_number = 0
    for row in _iterate_elements(archive, path, "row"):
        row_number = int(row.get("r", row_number + 1))
        column_number = 0
        for cell in row:
            letters = cell.get("r", "").rstrip("0123456789")
            column_number = 0 if letters else column_number + 1
            for letter in letters:
                column_number = 26 * column_number + int(letter, 36) - 9
            yield row_number - 1, column_number - 1, cell


def _read_sheet_paths(archive: zipfile.ZipFile) -> dict[str, str]:
    targets = {
        relationship.attrib["Id"]: posixpath.join("xl", relationship.attrib["Target"]).lstrip("/")
        for relationship in _iterate_elements(archive, "xl/_rels/workbook.xml.rels", "Relationship")
    }
    return {
        sheet.attrib["name"]: targets[value]
        for sheet in _iterate_elements(archive, "xl/workbook.xml", "sheet")
        for attribute, value in sheet.items()
        if attribute.endswith("}id")
    }


def _read_style_formats(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return the format for positive numbers by style index, if it does more than round and group digits."""
    codes = _BUILTIN_FORMATS | {
        element.attrib["numFmtId"]: element.attrib["formatCode"]
        for element in _iterate_elements(archive, "xl/styles.xml", "numFmt")
    }
    formats = {}
    for styles in _iterate_elements(archive, "xl/styles.xml", "cellXfs"):
        for style_index, style in enumerate(styles):
            code = codes.get(style.get("numFmtId", ""), "").partition(";")[0]
            code = re.sub(r'[_*].|\[[^$\]]*\]|[\\"]', "", code).strip()  # Padding, colours and escapes.
            if not re.fullmatch(r"(?i)general|@|[#,? ]*0?(\.[0#?]*)?(e[+-]0+)?", code):
                formats[str(style_index)] = code
    return formats
