"""The options of every command that reads a table."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from conceptserve.errors import InvalidInputError, quoted

if TYPE_CHECKING:
    from conceptserve.tables.table import Hints

Columns = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="The names of all columns, if a file has no header."),
]
DecimalMark = Annotated[
    Literal["point", "comma"] | None,
    typer.Option("--decimal", help="The decimal mark, if the numbers are ambiguous."),
]
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="A workbook's sheet; by default, the first.")
]
Text = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="The column of texts; by default, the one in training."),
]
Types = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN=number|category|date,…",
        help="How to read these columns. For dates like 01/02/2024, give dmy or mdy.",
    ),
]
Missing = Annotated[
    str | None,
    typer.Option(
        metavar="V,…",
        help="Values that mean missing. Numbers become special codes, and words replace NA, "
        "null and the other usual ones.",
    ),
]
Group = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="Keep the examples that share its value in one split."),
]
Time = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Validate and test on the latest examples.")
]


def names_in(columns: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for name in columns.split(",")) if columns else ()


def by_column(text: str | None, flag: str, expected: str) -> dict[str, str] | None:
    """Reads "A=x,B=y"."""
    if text is None:
        return None
    pairs = [part.rpartition("=") for part in text.split(",")]
    for _, _, part in (pair for pair in pairs if not pair[0]):
        raise InvalidInputError(f"{flag}: got {quoted(part)}; expected COLUMN={expected}")
    return {name.strip(): value.strip().lower() for name, _, value in pairs}


def hints_from(
    columns: str | None, decimal: DecimalMark, sheet: str | None = None, text: str | None = None
) -> "Hints":
    from conceptserve.tables.table import Hints

    return Hints(names_in(columns), decimal, sheet, text)
