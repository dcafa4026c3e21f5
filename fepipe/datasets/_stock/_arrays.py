"""The stock datasets of images that are held in memory. Each public function is the `load_data` of its name."""

import io

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._pickles import load_cifar
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError


def cifair10(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y", *, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return CIFAR-10 as ciFAIR-10 has it, with no test image that repeats a training one (Barz and Denzler, 2020)."""
    return load_cifar(SOURCES["cifair10"], root_dir, image_key, label_key, None, mirror)


def cifair100(
    root_dir: PathLike | None = None,
    image_key: str = "x",
    label_key: str = "y",
    label_mode: str = "fine",
    *,
    mirror: str | None = None,
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return ciFAIR's mended CIFAR-100, with uint8 labels of 100 "fine" or 20 "coarse" classes."""
    checks.one_of("label_mode", label_mode, ("fine", "coarse"))
    return load_cifar(SOURCES["cifair100"], root_dir, image_key, label_key, label_mode, mirror)


def cifar100(
    root_dir: PathLike | None = None,
    image_key: str = "x",
    label_key: str = "y",
    label_mode: str = "fine",
    channels_last: bool = True,
    *,
    mirror: str | None = None,
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 50,000 training and 10,000 evaluation samples: uint8 RGB images (32, 32, 3) and int64 labels.

    There are 100 "fine" or 20 "coarse" classes (Krizhevsky, 2009).
    """
    checks.one_of("label_mode", label_mode, ("fine", "coarse"))
    parts = load_cifar(SOURCES["cifar100"], root_dir, image_key, label_key, label_mode, mirror)
    for part in parts:
        part[label_key] = np.asarray(part[label_key], np.int64)
        if not channels_last:
            part[image_key] = np.moveaxis(part[image_key], -1, 1)
    return parts


def svhn_cropped(root_dir: PathLike | None = None, *, mirror: str | None = None) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 73,257 training and 26,032 test samples: uint8 RGB images `x` (32, 32, 3) and digits `y` of shape (1,)."""
    from scipy.io import loadmat

    source, parts = SOURCES["svhn_cropped"], []
    for path in source.fetch(source.checksums, source.folder(root_dir), mirror):
        with reading(path):
            variables = loadmat(path)
            # The files label the digit 0 as 10.
            parts.append(NumpyDataset({"x": np.moveaxis(variables["X"], -1, 0).copy(), "y": variables["y"] % 10}))
    return parts[0], parts[1]


_PLATELET_COLOURS = ((0, 40, 255), (0, 212, 255), (124, 255, 121), (127, 0, 0), (255, 70, 0), (255, 229, 0))


def em_3d(
    root_dir: PathLike | None = None, image_key: str = "image", label_key: str = "label", tile: bool = True
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return training and evaluation volumes (H, W, D), with float32 masks (H, W, D, 6). Nothing is downloaded.

    They show human platelets (Guay and others, 2021). The masks are of cell, mitochondrion, alpha granule,
    canalicular vessel, dense granule and dense granule core.

    Args:
        tile: give 75 and 25 overlapping tiles (256, 256, 24), which take 4 GB. Otherwise each dataset is one volume,
            (800, 800, 50) and (800, 800, 24).
    """
    import tifffile

    source, volumes, parts = SOURCES["em_3d"], [], []
    kinds = ("images/{}-images.tif", "labels-semantic/{}-semantic.tif")
    names = [f"platelet-em/{kind.format(depth)}" for depth in (50, 24) for kind in kinds]
    for origin, content in source.read(names, source.folder(root_dir), None).items():
        with reading(origin):
            volumes.append(np.moveaxis(tifffile.imread(io.BytesIO(content)), 0, 2))
    for image, colours, name in zip(volumes[::2], volumes[1::2], names[1::2], strict=True):
        if colours.shape != (*image.shape, 4):
            raise DataError(f"{name} must be RGBA of the shape {image.shape}, but has the shape {colours.shape}.")
        masks = np.stack([(colours == (*colour, 255)).all(-1) for colour in _PLATELET_COLOURS], -1)
        if unknown := np.count_nonzero((colours[..., 3] > 0) & ~masks.any(-1)):
            warn(f"{unknown:,} voxels of {name} have the colour of no class, and count as background.")
        cut = _tiles if tile else lambda volume: volume[None]
        parts.append(NumpyDataset({image_key: cut(image), label_key: cut(masks).astype(np.float32)}))
    return parts[0], parts[1]


def _tiles(volume: np.ndarray) -> np.ndarray:
    if any(size < least for size, least in zip(volume.shape, (256, 256, 24), strict=False)):
        raise DataError(f"A volume of the shape {volume.shape} is smaller than a tile. Pass tile=False.")
    tops, lefts = (range(0, size - 255, 128) for size in volume.shape[:2])
    fronts = range(0, volume.shape[2] - 23, 13)
    return np.stack([volume[y : y + 256, x : x + 256, z : z + 24] for z in fronts for y in tops for x in lefts])
