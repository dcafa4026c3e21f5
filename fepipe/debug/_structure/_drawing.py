"""Lay out a graph with Graphviz."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fepipe._core.files import PathLike, replacing
from fepipe.debug._listing import printable
from fepipe.errors import ConfigError

_FILLS = {"data": "#eeeeee", "op": "#d9e8f7", "weights": "#fde3c0", "function": "#ffffff", "trace": "#dcf0d9"}
_FONT = "Helvetica,Arial,sans-serif"
_LONGEST_LINE = 60
_PNG_DPI = 96
# Cairo draws no side of 2 ** 15 pixels.
_MOST_PIXELS = 30_000


@dataclass(frozen=True)
class Box:
    """A node of a graph.

    Attributes:
        lines: its name, and then details.
        kind: "data", "op", "weights" (an op or layer that has some), "function" or "trace".
        groups: the frames around it, from the outermost.
    """

    lines: Sequence[str]
    kind: str
    groups: Sequence[str] = ()


@dataclass(frozen=True)
class Arrow:
    """An edge between two boxes, given by their places. `shared` marks shared weights, rather than a flow of data."""

    tail: int
    head: int
    lines: Sequence[str] = ()
    shared: bool = False


def _label(lines: Sequence[str], bold: bool = False) -> str:
    """Write an HTML-like label in which every character of the lines stays text."""

    def plain(line: str) -> str:
        return html.escape(printable(line, _LONGEST_LINE)).replace("\\", "\\\\") or " "

    first, *others = map(plain, lines)
    return "<" + "<br/>".join([f"<b>{first}</b>" if bold else first, *others]) + ">"


@dataclass(repr=False)
class Graph:
    """A picture of boxes and arrows. `svg` is its text, `save` writes a file, and a notebook shows it."""

    _boxes: list[Box]
    _arrows: list[Arrow]

    def __len__(self) -> int:
        """Count the boxes."""
        return len(self._boxes)

    def __repr__(self) -> str:
        return f"<Graph of {len(self._boxes)} boxes; .save('graph.svg') draws it>"

    def _repr_svg_(self) -> str:
        return self.svg

    @cached_property
    def svg(self) -> str:
        """One `<svg>` element, with no script or link, which can stand inside a page."""
        text = self._graphviz().draw(format="svg", prog="dot").decode()
        return re.sub(r"<title>\w*(&#45;&gt;\w+)?</title>\n?", "", text[text.index("<svg") :])

    def save(self, path: PathLike) -> Path:
        """Write a file whose name ends in .svg or .png."""
        path = Path(path).expanduser()
        ending = path.suffix.lower()
        if ending not in (".svg", ".png"):
            raise ConfigError(f"Cannot save a graph as {path}. End its name with .svg or .png.")
        with replacing(path) as temporary:
            if ending == ".svg":
                temporary.write_text(self.svg, encoding="utf-8")
            else:
                graph = self._graphviz()
                graph.graph_attr.update(dpi=_PNG_DPI, size=_MOST_PIXELS // _PNG_DPI)
                temporary.write_bytes(graph.draw(format="png", prog="dot"))
        return path

    def _graphviz(self) -> Any:
        import pygraphviz

        graph = pygraphviz.AGraph(name="fepipe", directed=True, strict=False, ranksep=0.25, pad=0.15, fontname=_FONT)
        graph.node_attr.update(shape="box", style="filled,rounded", fontname=_FONT, fontsize=11, color="#777777")
        graph.node_attr.update(height=0.3, margin="0.18,0.06")
        graph.edge_attr.update(fontname=_FONT, fontsize=10, color="#666666", arrowsize=0.7)
        frames: dict[tuple[str, ...], pygraphviz.AGraph] = {(): graph}
        for place, box in enumerate(self._boxes):
            path: tuple[str, ...] = ()
            for group in box.groups:
                outer = frames[path]
                path += (group,)
                if path not in frames:
                    style = {"label": _label([group]), "labeljust": "l", "color": "#bbbbbb", "fontsize": 11}
                    style["labelloc"] = "b" if path == ("Traces",) else "t"  # Arrows would cross it at the top.
                    frames[path] = outer.add_subgraph(name=f"cluster{len(frames)}", style="rounded", **style)
            frames[path].add_node(place, label=_label(box.lines, box.kind != "function"), fillcolor=_FILLS[box.kind])
        for arrow in self._arrows:
            style = {"label": _label([f" {line} " for line in arrow.lines])} if arrow.lines else {}
            if arrow.shared:
                style |= {"style": "dashed", "dir": "none", "color": "#c2610c", "fontcolor": "#c2610c"}
            graph.add_edge(arrow.tail, arrow.head, **style)
        return graph
