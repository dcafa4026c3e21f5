"""Results that read as a table, in a terminal and in a notebook."""

import html
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fepipe._core.table import format_table
from fepipe._core.values import leaves
from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import framework_tensors


def in_units(size: float | None) -> str:
    """Write a number of bytes."""
    if size is None:
        return ""
    power = next((power for power in range(5) if abs(size) < 1024 ** (power + 1)), 5)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{size:.0f} B"


def printable(text: str, longest: int) -> str:
    """Spell out the characters that cannot be shown, and shorten the rest."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: longest + 1])
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


@dataclass(frozen=True)
class Form:
    """A value's shape, or None if it has none, and its dtype or type."""

    shape: tuple[int | None, ...] | None
    dtype: str

    def __str__(self) -> str:
        return self.dtype if self.shape is None else f"{self.shape} {self.dtype}"


def form_of(value: Any) -> Form:
    if (tensors := framework_tensors(value)) is not None:
        return Form(tuple(value.shape), tensors.dtype(value))
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return Form(tuple(value.shape), "str" if getattr(value.dtype, "kind", "") == "U" else str(value.dtype))
    return Form(None, type(value).__name__ + (f" of {len(value)}" if isinstance(value, list | tuple | dict) else ""))


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if framework_tensors(leaf) is not None]


def listed(forms: Sequence[Form]) -> str:
    return ", ".join(map(str, forms[:3])) + (f" and {len(forms) - 3} more" if len(forms) > 3 else "")


@dataclass(frozen=True)
class TextTable:
    """A table with a line above it and some below. `right` numbers the columns that hold figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    right: Collection[int] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        return "\n".join([self.title, format_table(self.header, self.rows, self.right), *self.notes])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[object]) -> str:
            sides = ["right" if column in self.right else "left" for column in range(len(cells))]
            made = (
                f'<{tag} style="text-align:{side};white-space:pre">{html.escape(str(cell))}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(made)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return (
            f"<p><b>{html.escape(self.title)}</b></p>"
            f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
            + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        )


class Preformatted:
    """The base of results that a notebook shows as they print."""

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


class Tabular:
    """The base of results that show as tables."""

    def tables(self) -> list[TextTable]:
        """Return the tables that it prints as."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self.tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables())
