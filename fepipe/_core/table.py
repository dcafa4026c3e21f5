"""Plain tables that read the same in a terminal, a log file and a notebook."""

from collections.abc import Collection, Sequence

from fepipe.errors import printable


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> str:
    """Lay rows out under a header, with the columns numbered in `right` aligned to the right."""
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    aligns = [str.rjust if column in right else str.ljust for column in range(len(header))]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip()
        for row in cells
    )
