"""One sample, a column of samples, and columns side by side."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe.display import _contents as contents
from fepipe.display._output import present, render
from fepipe.errors import ConfigError, ShapeError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In inches.
_CELL, _GAP, _LINE = 2.2, 0.14, 0.19
_LETTERS_IN_A_LINE = 26
_MOST_LINES = 10
_MOST_IN_A_ROW = 6
_NOT_FINITE = (1.0, 0.0, 1.0, 1.0)
# Text is the user's, so a dollar sign is no formula.
_PLAIN = {"parse_math": False, "fontsize": 10, "ha": "center"}


def _wrapped(text: str) -> list[str]:
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, _LETTERS_IN_A_LINE)]
    return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "..."]


def _colour(number: int) -> tuple[float, ...]:
    from matplotlib import colormaps

    return tuple(colormaps["tab10"](number % 10)[:3])


@dataclass
class _Cell:
    """One sample, ready to paint."""

    heading: list[str]
    text: list[str]
    image: np.ndarray | None
    masks: contents.Masks | None
    boxes: contents.Labelled
    points: contents.Labelled
    color_maps: Sequence[str]

    @property
    def caption(self) -> list[str]:
        if self.image is None:
            return []
        broken = np.count_nonzero(~np.isfinite(self.image))
        return [*self.text, f"{broken} NaN or inf"] if broken else self.text

    @property
    def height(self) -> float:
        if self.image is None:
            return _LINE * (len(self.text) + 1)
        return _CELL * float(np.clip(self.image.shape[0] / self.image.shape[1], 0.2, 1))

    def paint(self, axes: "Axes") -> None:
        from matplotlib import colormaps

        if self.image is None:
            axes.set_axis_off()
            axes.text(0.5, 0.5, "\n".join(self.text), va="center", **_PLAIN)
            return
        height, width = self.image.shape[:2]
        unit = contents.to_unit_range(self.image)
        pixels = np.ones((height, width, 4))
        if unit.ndim == 2:
            pixels[:] = colormaps[self.color_maps[0]](unit)
        else:
            pixels[..., : unit.shape[2]] = unit
        pixels[~np.isfinite(np.atleast_3d(unit)).all(2)] = _NOT_FINITE
        self._tint(pixels, axes)
        axes.imshow(pixels.clip(0, 1), interpolation="nearest" if max(height, width) <= 220 else "antialiased")
        axes.set(xticks=[], yticks=[], autoscale_on=False)
        axes.spines[:].set_color("0.75")
        self._mark(axes)

    def _tint(self, pixels: np.ndarray, axes: "Axes") -> None:
        from matplotlib import colormaps
        from matplotlib.patches import Patch

        if self.masks is None:
            return
        if (heat := self.masks.heat) is not None:
            pixels[:] = (pixels + colormaps[self.color_maps[1]](heat)) / 2
            pixels[~np.isfinite(heat)] = _NOT_FINITE
        legend = []
        for number, (region, label) in self.masks.regions.items():
            pixels[region] = 0.4 * pixels[region] + 0.6 * np.array([*_colour(number), 1])
            if label:
                legend.append(Patch(color=_colour(number), label=label.replace("$", r"\$")))
        if 0 < len(legend) <= 10:
            axes.legend(handles=legend, loc="lower right", fontsize=7, handlelength=0.8, borderaxespad=0.2)

    def _mark(self, axes: "Axes") -> None:
        from matplotlib.patches import Rectangle

        def write(x: float, y: float, offset: int, label: str, colour: tuple[float, ...]) -> None:
            ground = {"facecolor": colour, "pad": 1, "linewidth": 0}
            style = {"color": "white", "fontsize": 7, "va": "top", "bbox": ground, "parse_math": False}
            axes.annotate(label, (x, y), (offset, -offset), textcoords="offset points", clip_on=True, **style)

        # A box runs along the edges of pixels, and a keypoint sits at a pixel's centre.
        for (x, y, width, height), label, number in self.boxes:
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), width, height, fill=False, color=_colour(number), lw=1.5))
            write(max(x, 0) - 0.5, max(y, 0) - 0.5, 1, label, _colour(number))
        for (x, y), label, number in self.points:
            axes.plot(x, y, "o", color=_colour(number), markeredgecolor="white", markersize=6)
            write(x, y, 4, label, _colour(number))


class Display:
    """What all displays can do."""

    batch_size = 1
    _cells: list[list[_Cell]]

    def cell_rows(self) -> list[list[_Cell]]:
        """Return the samples row by row, for a display that holds this one."""
        return self._cells

    def show(
        self, save_path: PathLike | None = None, verbose: bool = True, scale: float = 1, interactive: bool = False
    ) -> None:
        """Show the picture in a notebook or window, or save it.

        Args:
            save_path: a file that ends in .png, .jpg, .svg, .pdf or .html. With no ending it becomes a PNG.
            verbose: print where it was saved.
            scale: multiplies the number of pixels along each side.
            interactive: in a notebook, go through pyplot, so that `%matplotlib widget` can zoom.
        """
        present(self._draw, save_path, verbose, scale, interactive)

    def _repr_png_(self) -> bytes:
        return render(self._draw)

    def _draw(self, figure: "Figure") -> None:
        rows = self.cell_rows()
        above = [_LINE * max(len(cell.heading) for cell in row) + _GAP for row in rows]
        below = [_LINE * max(len(cell.caption) for cell in row) for row in rows]
        heights = [max(cell.height for cell in row) for row in rows]
        width = len(rows[0]) * (_CELL + _GAP) + _GAP
        top = sum(above + heights + below) + _GAP
        size = np.array([width, top, width, top])
        figure.set_size_inches(width, top)
        for row, before, height, after in zip(rows, above, heights, below, strict=True):
            top -= before
            for number, cell in enumerate(row):
                left = _GAP + number * (_CELL + _GAP)
                cell.paint(figure.add_axes(np.array([left, top - height, _CELL, height]) / size))
                texts = ((cell.heading, top + 0.03, "bottom"), (cell.caption, top - height - 0.04, "top"))
                for lines, y, side in texts:
                    figure.text((left + _CELL / 2) / width, y / size[1], "\n".join(lines), va=side, **_PLAIN)
            top -= height + after


class ImageDisplay(Display):
    """One sample. Every value may be an array or either framework's tensor.

    Args:
        image: (H, W), or with 1, 3 or 4 channels first or last. Bytes and values in 0..1 keep their brightness, and any
            other range is stretched. NaN and infinity are magenta, and are counted under the picture.
        text: shown under the image, or alone.
        masks: a map of class ids, a stack of masks, or a heat map; or `(masks, names)`.
        bboxes: rows of (x, y, width, height) from the top left, each with an optional label. A class's number picks
            the colour. A detector's rows go on with a score, and perhaps with 0 for those that are not selected.
        keypoints: rows of (x, y), or `(keypoints, names)`. A third column of 0, 1 and 2 is COCO's visibility, and
            points with 0 are not drawn.
        title: shown above.
        mask_threshold: a mask covers the pixels above this. For a stack of masks the default is 0.5.
        color_map: Matplotlib's colour map for a one-channel image, or a pair with the one for a heat map.
        class_names: the names of the boxes' classes, as a list or by label.
        min_score: leave out a detector's boxes that score less.
    """

    def __init__(
        self,
        image: object = None,
        text: object = None,
        masks: object = None,
        bboxes: object = None,
        keypoints: object = None,
        title: str | None = None,
        mask_threshold: float | None = None,
        color_map: str | tuple[str, str] = ("gray", "turbo"),
        *,
        class_names: contents.ClassNames = (),
        min_score: float | None = None,
    ) -> None:
        from matplotlib import colormaps

        if image is None and masks is None and (text is None or bboxes is not None or keypoints is not None):
            raise ConfigError("A display needs an image, masks or text. Boxes and keypoints need an image or masks.")
        for name, threshold in (("mask_threshold", mask_threshold), ("min_score", min_score)):
            if threshold is not None:
                checks.number(name, threshold)
        names = (color_map, "turbo") if isinstance(color_map, str) else tuple(color_map)
        if len(names) != 2 or not all(name in colormaps for name in names):
            raise ConfigError(f"color_map must name one or two of Matplotlib's colour maps, but is {color_map!r}.")
        self.title = title
        pixels = None if image is None else contents.read_image(image)
        size = None if pixels is None else pixels.shape[:2]
        overlay = None if masks is None else contents.read_masks(masks, size, mask_threshold)
        if pixels is None and overlay is not None:
            pixels = np.zeros(overlay.shape)
        sides = ("x", "y", "width", "height")
        boxes = [] if bboxes is None else contents.read_marks("bboxes", bboxes, sides, class_names, min_score)
        points = [] if keypoints is None else contents.read_marks("keypoints", keypoints, ("x", "y"))
        heading = _wrapped("" if title is None else str(title))
        lines = _wrapped("" if text is None else contents.read_text(text))
        self._cells = [[_Cell(heading, lines, pixels, overlay, boxes, points, names)]]


class BatchDisplay(Display):
    """A column with a row for each sample. The arguments are ImageDisplay's, each with a batch axis or as a list.

    The names in `(masks, names)` and `(keypoints, names)` hold for every sample, or have a batch axis too.
    """

    def __init__(
        self,
        image: object = None,
        text: object = None,
        masks: object = None,
        bboxes: object = None,
        keypoints: object = None,
        title: str | None = None,
        mask_threshold: float | None = None,
        color_map: str | tuple[str, str] = ("gray", "turbo"),
        *,
        class_names: contents.ClassNames = (),
        min_score: float | None = None,
    ) -> None:
        given = {"image": image, "text": text, "masks": masks, "bboxes": bboxes, "keypoints": keypoints}
        columns = {name: _samples(name, value) for name, value in given.items() if value is not None}
        sizes = {name: len(samples) for name, samples in columns.items()}
        if not sizes:
            raise ConfigError("A display needs an image, masks or text.")
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise ShapeError(f"BatchDisplay needs the same number of samples, 1 or more, in each of {sizes}.")
        self.title = title
        self.batch_size = max(sizes.values())
        self._cells = []
        style: dict[str, Any] = {"color_map": color_map, "class_names": class_names, "min_score": min_score}
        for row in range(self.batch_size):
            sample: dict[str, Any] = {name: samples[row] for name, samples in columns.items()}
            heading = title if row == 0 else None
            display = ImageDisplay(**sample, title=heading, mask_threshold=mask_threshold, **style)
            self._cells += display.cell_rows()


def _samples(name: str, batch: Any) -> list[object]:
    values, labels = (batch, None) if name == "text" else contents.split_labels(batch)
    if not isinstance(values, list | tuple) and not len(getattr(values, "shape", ())):
        raise ShapeError(f"BatchDisplay needs a batch axis in {name}, but it is {values!r:.60}. Use ImageDisplay.")
    if labels is None:
        return list(values)
    shared = isinstance(batch[1], str) or all(isinstance(label, str | bytes) for label in batch[1])
    if not shared and len(batch[1]) != len(values):
        raise ShapeError(f"{name} has {len(values)} samples, but names for {len(batch[1])}.")
    return [(value, labels if shared else batch[1][row]) for row, value in enumerate(values)]


class GridDisplay(Display):
    """Displays side by side, all with the same number of samples. A long row of single samples wraps."""

    def __init__(self, columns: Sequence[Display]) -> None:
        if not isinstance(columns, Sequence) or not columns or not all(isinstance(c, Display) for c in columns):
            raise ConfigError(f"columns must be a list of ImageDisplays or BatchDisplays, but is {columns!r:.80}.")
        sizes = [column.batch_size for column in columns]
        if len(set(sizes)) > 1:
            raise ShapeError(f"The columns of a GridDisplay must have the same number of samples, but have {sizes}.")
        self.columns = list(columns)
        self.batch_size = sizes[0]

    def cell_rows(self) -> list[list[_Cell]]:
        columns = [column.cell_rows() for column in self.columns]
        if self.batch_size > 1:
            return [[cell for part in parts for cell in part] for parts in zip(*columns, strict=True)]
        cells = [cell for rows in columns for row in rows for cell in row]
        return [cells[start : start + _MOST_IN_A_ROW] for start in range(0, len(cells), _MOST_IN_A_ROW)]
