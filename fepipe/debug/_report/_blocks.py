"""What a report's sections are made of. Blocks hold text and pictures, never markup; the template adds that."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

from fepipe.debug._listing import Listing


@dataclass(frozen=True)
class Paragraph:
    """`tone` is "plain", "muted", "good", "warning" or "bad"."""

    text: str
    tone: str = "plain"


@dataclass(frozen=True)
class Code:
    """Text whose lines and spaces are kept."""

    text: str


@dataclass(frozen=True)
class Picture:
    """A file of the media type `kind`. In an `<img>`, an SVG can neither run script nor load anything."""

    content: bytes = field(repr=False)
    kind: str
    caption: str

    @property
    def uri(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Gallery:
    """Pictures side by side: in equal columns, or each at its own size."""

    pictures: Sequence[Picture]
    columns: bool = True


@dataclass(frozen=True)
class Bar:
    """A figure in a Listing, with a bar that fills `share` of its cell."""

    share: float
    text: str


@dataclass(frozen=True)
class Folded:
    """Blocks that show when their title is clicked."""

    title: str
    blocks: Sequence["Block"]


# A Listing's cell is a Picture, a Bar or text.
Block = Paragraph | Code | Gallery | Listing | Folded
