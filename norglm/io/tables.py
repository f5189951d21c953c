"""Renders tables for a terminal, a spreadsheet, Markdown or LaTeX. Cell content is escaped in every format."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Cell = str | int | float | None
TableFormat = Literal["text", "csv", "markdown", "latex"]

_TABULATE_STYLES = {"text": "simple", "markdown": "pipe", "latex": "latex_booktabs"}
_NO_BREAK_SPACE = "\u00a0"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    is_prose: bool = False
    """Whether to left-align every column. By default only the first is."""

    def as_format(self, kind: TableFormat) -> str:
        """Render the table in the format `kind`."""
        if kind == "csv":
            return self._render_csv()
        from tabulate import tabulate

        escape = escape_markdown if kind == "markdown" else replace_unprintable
        header, *rows = ([escape(format_cell(cell)) for cell in row] for row in (self.header, *self.rows))
        if kind == "latex":
            # After the \\ that ends a row, [ or * would be read as its option. The placeholder becomes {} below.
            for row in (header, *rows):
                row[0] = re.sub(r"^(?=[\[*])", _NO_BREAK_SPACE, row[0])
        alignments = ["left", *["left" if self.is_prose else "right"] * (len(header) - 1)]
        body = tabulate(
            rows, header, _TABULATE_STYLES[kind], disable_numparse=True, colalign=alignments, preserve_whitespace=True
        )
        title = escape(self.title)
        notes = [escape(note) for note in self.notes]
        if kind == "latex":
            return "\n".join([*(f"% {line}" for line in (title, *notes)), body.replace(_NO_BREAK_SPACE, "{}")])
        if kind == "markdown":
            return "\n\n".join([f"### {title}", body, *notes])
        return "\n".join([title, body, *notes])

    def split_columns(self, max_columns: int) -> list["Table"]:
        """Return tables with the first column and up to `max_columns` others each. The last one has the notes."""
        tables = []
        for start in range(1, len(self.header), max_columns):
            header, *rows = ([row[0], *row[start : start + max_columns]] for row in (self.header, *self.rows))
            non_empty_rows = [row for row in rows if set(row[1:]) != {None}]
            tables.append(Table(self.title, list(map(str, header)), non_empty_rows))
        return [*tables[:-1], tables[-1]._replace(notes=self.notes)]

    def _render_csv(self) -> str:
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        note_rows = ([note, *[None] * (len(self.header) - 1)] for note in self.notes)
        writer.writerows(map(_escape_formula, row) for row in (self.header, *self.rows, *note_rows))
        return buffer.getvalue().removesuffix("\n")


def format_cell(cell: Cell) -> str:
    """Return `cell` as text. A float has three significant digits, or all its integer digits if there are more."""
    if cell is None:
        return ""
    if isinstance(cell, int):
        return f"{cell:,}"
    if not isinstance(cell, float):
        return cell
    exponent = int(f"{cell:.2e}".partition("e")[2] or 0)
    return f"{cell:,.{max(0, 2 - exponent)}f}" if cell else "0"


def replace_unprintable(text: str) -> str:
    """Replace line breaks and control characters, which a terminal would interpret, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", replace_unprintable(text))


def _escape_formula(cell: Cell) -> Cell:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
