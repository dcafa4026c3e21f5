"""One sample, a column of samples, and columns side by side."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe.display._contents import read_image, read_marks, read_masks, read_text, split_labels, to_unit_range
from fepipe.display._output import present, render
from fepipe.errors import ConfigError, ShapeError

# In inches.
_CELL, _GAP, _LINE = 2.2, 0.14, 0.19
_LETTERS_IN_A_LINE, _MOST_LINES, _MOST_IN_A_ROW = 26, 10, 6
_NOT_FINITE = (1.0, 0.0, 1.0, 1.0)
# Text is the user's, so a dollar sign is no formula.
_PLAIN = {"parse_math": False, "fontsize": 10, "ha": "center"}


def _wrapped(text: str) -> list[str]:
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, _LETTERS_IN_A_LINE)]
    return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "..."]


def _colour(number: int) -> tuple[float, float, float]:
    from matplotlib import colormaps

    return colormaps["tab10"](number % 10)[:3]


class Display:
    """What all displays can do."""

    batch_size = 1

    def _rows(self) -> list[list["ImageDisplay"]]:
        raise NotImplementedError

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

    def _draw(self, figure: Any) -> None:
        rows = self._rows()
        above = [_LINE * max(len(cell._heading) for cell in row) + _GAP for row in rows]
        below = [_LINE * max(len(cell._caption) for cell in row) for row in rows]
        heights = [max(cell._height for cell in row) for row in rows]
        width, top = len(rows[0]) * (_CELL + _GAP) + _GAP, sum(above + heights + below) + _GAP
        size = np.array([width, top, width, top])
        figure.set_size_inches(width, top)
        for row, before, height, after in zip(rows, above, heights, below, strict=True):
            top -= before
            for number, cell in enumerate(row):
                left = _GAP + number * (_CELL + _GAP)
                cell._paint(figure.add_axes(np.array([left, top - height, _CELL, height]) / size))
                texts = ((cell._heading, top + 0.03, "bottom"), (cell._caption, top - height - 0.04, "top"))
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
        bboxes: rows of (x, y, width, height) from the top left, each with an optional label.
        keypoints: rows of (x, y), or `(keypoints, names)`.
        title: shown above.
        mask_threshold: a mask covers the pixels above this. For a stack of masks the default is 0.5.
        color_map: Matplotlib's colour map for a one-channel image, or a pair with the one for a heat map.
    """

    def __init__(
        self,
        image: Any = None,
        text: Any = None,
        masks: Any = None,
        bboxes: Any = None,
        keypoints: Any = None,
        title: str | None = None,
        mask_threshold: float | None = None,
        color_map: str | tuple[str, str] = ("gray", "turbo"),
    ) -> None:
        from matplotlib import colormaps

        if image is None and masks is None and (text is None or bboxes is not None or keypoints is not None):
            raise ConfigError("A display needs an image, masks or text. Boxes and keypoints need an image or masks.")
        if mask_threshold is not None:
            checks.number("mask_threshold", mask_threshold)
        names = (color_map, "turbo") if isinstance(color_map, str) else tuple(color_map)
        if len(names) != 2 or not all(name in colormaps for name in names):
            raise ConfigError(f"color_map must name one or two of Matplotlib's colour maps, but is {color_map!r}.")
        self.title, self._color_maps = title, names
        self._image = None if image is None else read_image(image)
        size = None if self._image is None else self._image.shape[:2]
        self._masks = None if masks is None else read_masks(masks, size, mask_threshold)
        if self._image is None and self._masks is not None:
            self._image = np.zeros(self._masks.shape)
        self._boxes = [] if bboxes is None else read_marks("bboxes", bboxes, ("x", "y", "width", "height"))
        self._points = [] if keypoints is None else read_marks("keypoints", keypoints, ("x", "y"))
        self._heading = _wrapped("" if title is None else str(title))
        self._text = _wrapped("" if text is None else read_text(text))
        self._caption: list[str] = []
        self._height = _LINE * (len(self._text) + 1)
        if self._image is not None:
            broken = np.count_nonzero(~np.isfinite(self._image))
            self._caption = self._text + [f"{broken} NaN or inf"] * bool(broken)
            self._height = _CELL * float(np.clip(self._image.shape[0] / self._image.shape[1], 0.2, 1))

    def _rows(self) -> list[list["ImageDisplay"]]:
        return [[self]]

    def _paint(self, axes: Any) -> None:
        from matplotlib import colormaps

        if self._image is None:
            axes.set_axis_off()
            axes.text(0.5, 0.5, "\n".join(self._text), va="center", **_PLAIN)
            return
        height, width = self._image.shape[:2]
        unit = to_unit_range(self._image)
        pixels = np.ones((height, width, 4))
        if unit.ndim == 2:
            pixels[:] = colormaps[self._color_maps[0]](unit)
        else:
            pixels[..., : unit.shape[2]] = unit
        pixels[~np.isfinite(np.atleast_3d(unit)).all(2)] = _NOT_FINITE
        self._tint(pixels, axes)
        axes.imshow(pixels.clip(0, 1), interpolation="nearest" if max(height, width) <= 220 else "antialiased")
        axes.set(xticks=[], yticks=[], autoscale_on=False)
        axes.spines[:].set_color("0.75")
        self._mark(axes)

    def _tint(self, pixels: np.ndarray, axes: Any) -> None:
        from matplotlib import colormaps
        from matplotlib.patches import Patch

        if self._masks is None:
            return
        if (heat := self._masks.heat) is not None:
            pixels[:] = (pixels + colormaps[self._color_maps[1]](heat)) / 2
            pixels[~np.isfinite(heat)] = _NOT_FINITE
        legend = []
        for number, (region, label) in self._masks.regions.items():
            pixels[region] = 0.4 * pixels[region] + 0.6 * np.array([*_colour(number), 1])
            legend += [Patch(color=_colour(number), label=label.replace("$", r"\$"))] * bool(label)
        if 0 < len(legend) <= 10:
            axes.legend(handles=legend, loc="lower right", fontsize=7, handlelength=0.8, borderaxespad=0.2)

    def _mark(self, axes: Any) -> None:
        from matplotlib.patches import Rectangle

        def write(x: float, y: float, offset: int, label: str, colour: Any) -> None:
            ground = {"facecolor": colour, "pad": 1, "linewidth": 0}
            style = {"color": "white", "fontsize": 7, "va": "top", "bbox": ground, "parse_math": False}
            axes.annotate(label, (x, y), (offset, -offset), textcoords="offset points", clip_on=True, **style)

        # A box runs along the edges of pixels, and a keypoint sits at a pixel's centre.
        for number, ((x, y, width, height), label) in enumerate(self._boxes):
            if width or height:  # Batches pad with empty boxes.
                axes.add_patch(Rectangle((x - 0.5, y - 0.5), width, height, fill=False, color=_colour(number), lw=1.5))
                write(max(x, 0) - 0.5, max(y, 0) - 0.5, 1, label, _colour(number))
        for number, ((x, y), label) in enumerate(self._points):
            axes.plot(x, y, "o", color=_colour(number), markeredgecolor="white", markersize=6)
            write(x, y, 4, label, _colour(number))


class BatchDisplay(Display):
    """A column with a row for each sample. The arguments are ImageDisplay's, each with a batch axis or as a list.

    The names in `(masks, names)` and `(keypoints, names)` hold for every sample, or have a batch axis too.
    """

    def __init__(
        self,
        image: Any = None,
        text: Any = None,
        masks: Any = None,
        bboxes: Any = None,
        keypoints: Any = None,
        title: str | None = None,
        mask_threshold: float | None = None,
        color_map: str | tuple[str, str] = ("gray", "turbo"),
    ) -> None:
        given = {"image": image, "text": text, "masks": masks, "bboxes": bboxes, "keypoints": keypoints}
        columns = {name: _samples(name, value) for name, value in given.items() if value is not None}
        sizes = {name: len(samples) for name, samples in columns.items()}
        if not sizes:
            raise ConfigError("A display needs an image, masks or text.")
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise ShapeError(f"BatchDisplay needs the same number of samples, 1 or more, in each of {sizes}.")
        self.title, self.batch_size = title, max(sizes.values())
        self._cells = [
            ImageDisplay(
                **{name: samples[row] for name, samples in columns.items()},
                title=None if row else title,
                mask_threshold=mask_threshold,
                color_map=color_map,
            )
            for row in range(self.batch_size)
        ]

    def _rows(self) -> list[list[ImageDisplay]]:
        return [[cell] for cell in self._cells]


def _samples(name: str, batch: Any) -> list[Any]:
    values, labels = (batch, None) if name == "text" else split_labels(batch)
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
        self.columns, self.batch_size = list(columns), sizes[0]

    def _rows(self) -> list[list[ImageDisplay]]:
        columns = [column._rows() for column in self.columns]
        if self.batch_size > 1:
            return [[cell for part in parts for cell in part] for parts in zip(*columns, strict=True)]
        cells = [cell for rows in columns for row in rows for cell in row]
        return [cells[start : start + _MOST_IN_A_ROW] for start in range(0, len(cells), _MOST_IN_A_ROW)]
