"""Formatting tables as CSV or as terminal text, with untrusted names escaped."""

import csv
import io
import re
from collections.abc import Sequence

Row = Sequence[str | float]

# A spreadsheet that splits at semicolons or tabs honors quotes only in a row's first field, so a
# cell can also begin after one of those characters or after a line break.
_EMBEDDED_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[\s"]*[=+\-@])""")
_BOOLEAN_OR_DATE = re.compile(r"(?i)true|false|[a-z]{3,9}[ /-]?\d+")


def _escape_csv_text(text: str) -> str:
    """Prefix an apostrophe wherever a spreadsheet would parse a formula, a number or a date."""
    is_literal = text[:1].isalpha() and not _BOOLEAN_OR_DATE.fullmatch(text)
    return _EMBEDDED_FORMULA.sub("'", text if is_literal else f"'{text}")


def _round_number(value: float) -> float:
    """Round to 7 significant digits. An integer is written in full, without a decimal point."""
    return int(value) if float(value).is_integer() else float(f"{value:.7g}")


def format_csv(header: Sequence[str], rows: Sequence[Row]) -> bytes:
    """Format a table as CSV in which a spreadsheet evaluates no text cell.

    Args:
        header: The column names.
        rows: The cells. Strings are quoted, and numbers are rounded to 7 significant digits.

    Returns:
        The file content, in UTF-8.
    """
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_STRINGS).writerows(
        [_escape_csv_text(cell) if isinstance(cell, str) else _round_number(cell) for cell in row]
        for row in (header, *rows)
    )
    return text.getvalue().encode("utf-8", "backslashreplace")


def escape_unprintable(text: str) -> str:
    """Escape the characters that a terminal would interpret.

    Args:
        text: Untrusted text, such as a file name.

    Returns:
        The text, with a backslash escape in place of each unprintable character.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _format_cell(cell: str | float) -> str:
    if isinstance(cell, str):
        return escape_unprintable(cell)
    return f"{cell:.{4 if abs(cell) < 2 else 2}f}"


def format_table(header: Sequence[str], rows: Sequence[Row]) -> str:
    """Format a table for a terminal, with text aligned left and numbers aligned right.

    Args:
        header: The column names.
        rows: At least one row. Numbers get 4 decimals if their magnitude is below 2, otherwise 2.

    Returns:
        The lines of the table, without a final newline.
    """
    text_rows = [list(map(_format_cell, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    justifiers = [str.ljust if isinstance(cell, str) else str.rjust for cell in rows[0]]
    return "\n".join(
        "  ".join(
            justify(cell, width)
            for cell, width, justify in zip(row, widths, justifiers, strict=True)
        ).rstrip()
        for row in text_rows
    )
