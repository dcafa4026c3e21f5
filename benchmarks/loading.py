"""Loading workloads. A contender runs epochs for ever, and calls `tick` with the number of samples after each.

small     32 x 32 images: normalise, pad, crop, flip, cut a hole, put the channels first; smoothed one-hot labels
recipe-N  the same images through a chain of moves and tone curves that is drawn from the seed N
photos    500 x 375 JPEG files: decode, crop and resize to 224, flip, normalise, put the channels first
custom    32 x 32 images: a Python op that adds noise, then a rotation
parquet   rows of 128 tokens in 16 shards, shuffled
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

Tick = Callable[[int], None]
# It takes an epoch's number, and yields batches of images or tokens.
Epoch = Callable[[int], Iterable[Any]]
RECIPES = [f"recipe-{seed}" for seed in range(1, 31)]
SAMPLES = {"small": 50_000, "photos": 640, "custom": 8192, "parquet": 32_768} | dict.fromkeys(RECIPES, 50_000)
BATCH = dict.fromkeys(SAMPLES, 128) | {"photos": 32, "parquet": 64}
SHARDS = 16
MEAN, STD = np.float32([125, 123, 114]), np.float32([63, 62, 67])
SMOOTHED = np.eye(10, dtype=np.float32) * 0.8 + 0.02


class Contender(NamedTuple):
    """`against` names the one to compare with, which by default is the workload's first."""

    run: Callable[[Path, Tick], None]
    library: str = "fepipe"
    against: str = ""


def thumbnails(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (count, 32, 32, 3), np.uint8), rng.integers(0, 10, count)


def files(folder: Path, suffix: str) -> list[str]:
    return sorted(map(str, folder.glob(f"*.{suffix}")))


def write_files(workload: str, folder: Path) -> None:
    if workload == "photos":
        from sklearn.datasets import load_sample_images

        originals = load_sample_images().images
        for number in range(SAMPLES[workload]):
            top, left = number % 51, number % 140
            cv2.imwrite(str(folder / f"{number}.jpg"), originals[number % 2][top : top + 375, left : left + 500, ::-1])
    elif workload == "parquet":
        import pyarrow.parquet

        tokens = np.random.default_rng(0).integers(50_000, size=(SAMPLES[workload], 128), dtype=np.int32)
        for number, rows in enumerate(np.split(tokens, SHARDS)):
            table = pyarrow.table({"x": list(rows)})
            pyarrow.parquet.write_table(table, folder / f"{number}.parquet", row_group_size=1024)


def columns(workload: str, folder: Path) -> tuple[Any, np.ndarray]:
    count = SAMPLES[workload]
    return (files(folder, "jpg"), np.arange(count) % 10) if workload == "photos" else thumbnails(count)


def add_noise(image: np.ndarray) -> np.ndarray:
    return (image + np.random.normal(size=image.shape)).astype(np.float32)


def drawn_recipe(workload: str) -> list[Any]:
    """Three to six ops, each alone or under Sometimes or OneOf, with a shift and a cast to floats among them."""
    from fepipe.ops import numpyop as op

    rng = random.Random(RECIPES.index(workload) + 1)
    moves = [op.HorizontalFlip, op.VerticalFlip, op.Flip, op.Transpose, op.RandomRotate90]
    curves = [op.Brightness, op.RandomBrightnessContrast, op.RandomGamma, op.Solarize, op.Posterize, op.InvertImg]
    curves += [op.RGBShift, op.ChannelDropout, op.MultiplicativeNoise]

    def one() -> Any:
        kind = rng.choice(moves + curves)
        return kind(image_in="x") if kind in moves else kind("x", "x")

    wrappings = [one, lambda: op.Sometimes(one()), lambda: op.OneOf(one(), one())]
    parts = [[rng.choice(wrappings)()] for _ in range(rng.randint(3, 6))]
    border = rng.choice([cv2.BORDER_CONSTANT, cv2.BORDER_REFLECT_101])
    parts.append([op.PadIfNeeded(40, 40, border, image_in="x"), op.RandomCrop(32, 32, image_in="x")])
    normalizes = rng.random() < 0.5
    parts.append([] if normalizes else [op.ToFloat("x", "x")])
    rng.shuffle(parts)
    return [*itertools.chain(*parts), *[op.Normalize("x", "x")] * normalizes, op.ChannelTranspose("x", "x")]


def described(op: Any) -> str:
    inner = ", ".join(map(described, op.child_ops()))
    return type(op).__name__ + (inner and f"({inner})")


def with_fepipe(
    workload: str, folder: Path, cache: bool = False, min_size: int | None = None, **settings: Any
) -> Epoch:
    import fepipe as fe
    from fepipe.ops import numpyop as op

    normalize = op.Normalize("x", "x", mean=MEAN.tolist(), std=STD.tolist(), max_pixel_value=1)
    flip, planar = op.Sometimes(op.HorizontalFlip(image_in="x")), op.ChannelTranspose("x", "x")
    shift = [op.PadIfNeeded(40, 40, image_in="x"), op.RandomCrop(32, 32, image_in="x")]
    hole, smooth = op.CoarseDropout("x", "x", max_holes=1), op.Onehot("y", "y", 10, 0.2)
    read = [op.ReadImage("x", "x", min_size=min_size), op.Cache() if cache else None]
    fixed = {
        "small": [normalize, *shift, flip, hole, planar, smooth],
        "photos": [*read, op.RandomResizedCrop(224, 224, image_in="x"), flip, normalize, planar],
        "custom": [op.LambdaOp(add_noise, "x", "x"), op.Rotate(60, image_in="x")],
    }
    ops = drawn_recipe(workload) if workload in RECIPES else fixed.get(workload)
    if workload == "parquet":
        data: Any = fe.datasets.ParquetDataset(files(folder, "parquet"))
    else:
        data = fe.datasets.NumpyDataset(dict(zip("xy", columns(workload, folder), strict=True)))
    pipeline = fe.Pipeline(data, batch_size=BATCH[workload], ops=ops, **settings)
    return lambda epoch: (batch["x"] for batch in pipeline("train", epoch))


def gather_and_cast(workload: str, folder: Path) -> Epoch:
    """The least that any recipe must do, on one thread."""
    (x, _), size = columns(workload, folder), BATCH[workload]

    def epoch(number: int) -> Iterator[np.ndarray]:
        order = np.random.default_rng(number).permutation(len(x))
        return (x[order[start : start + size]].astype(np.float32) for start in range(0, len(x), size))

    return epoch


def random_part(rows: int, columns: int) -> tuple[int, int, int, int]:
    """Return top, left, height and width, drawn as RandomResizedCrop draws them."""
    while True:
        area, ratio = rows * columns * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        height, width = round((area / ratio) ** 0.5), round((area * ratio) ** 0.5)
        if height <= rows and width <= columns:
            return random.randint(0, rows - height), random.randint(0, columns - width), height, width


def normalized(images: np.ndarray) -> np.ndarray:
    """Cast while the channels are put first, and then work in place."""
    planes = np.moveaxis(images, -1, -3).astype(np.float32, order="C")
    planes -= MEAN[:, None, None]
    planes *= 1 / STD[:, None, None]
    return planes


class ByHand:
    """The same work in plain NumPy and OpenCV, one sample at a time."""

    def __init__(self, workload: str, folder: Path) -> None:
        cv2.setNumThreads(0)
        self.workload, (self.x, y) = workload, columns(workload, folder)
        self.y = SMOOTHED[y] if workload == "small" else y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        return getattr(self, self.workload)(self.x[index]), self.y[index]

    @staticmethod
    def finish(image: np.ndarray) -> np.ndarray:
        return normalized(cv2.flip(image, 1) if random.random() < 0.5 else image)

    def small(self, image: np.ndarray) -> np.ndarray:
        top, left, row, column = map(random.randrange, (9, 9, 25, 25))
        padded = cv2.copyMakeBorder(image, 4, 4, 4, 4, cv2.BORDER_REFLECT_101)
        result = self.finish(padded[top : top + 32, left : left + 32])
        result[:, row : row + 8, column : column + 8] = 0
        return result

    def photos(self, path: str) -> np.ndarray:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        top, left, height, width = random_part(*image.shape[:2])
        return self.finish(cv2.resize(image[top : top + height, left : left + width], (224, 224)))

    def custom(self, image: np.ndarray) -> np.ndarray:
        matrix = cv2.getRotationMatrix2D((15.5, 15.5), random.uniform(-60, 60), 1)
        return cv2.warpAffine(add_noise(image), matrix, (32, 32), borderMode=cv2.BORDER_REFLECT_101)


def with_dataloader(workload: str, folder: Path) -> Epoch:
    from torch.utils.data import DataLoader

    loader = DataLoader(ByHand(workload, folder), BATCH[workload], shuffle=True, num_workers=2, persistent_workers=True)
    return lambda _: (images for images, _ in loader)


def with_grain(workload: str, folder: Path) -> Epoch:
    import grain

    source, options = grain.MapDataset.source(ByHand(workload, folder)), grain.ReadOptions(2, 4)
    return lambda epoch: (x for x, _ in source.shuffle(epoch).batch(BATCH[workload]).to_iter_dataset(options))


def with_spdl(workload: str, folder: Path) -> Epoch:
    """SPDL's threads around OpenCV. Its own decoder needs a system FFmpeg."""
    from spdl.pipeline import PipelineBuilder

    samples = ByHand(workload, folder)

    def load(indices: list[int]) -> np.ndarray:
        return np.stack([samples[index][0] for index in indices])

    def epoch(number: int) -> Iterator[np.ndarray]:
        order = np.random.default_rng(number).permutation(len(samples)).reshape(-1, BATCH[workload]).tolist()
        pipeline = PipelineBuilder().add_source(order).pipe(load, concurrency=2).add_sink(4).build(num_threads=2)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def with_tf_data(workload: str, folder: Path) -> Epoch:
    """Whole batches at once, which is several times as fast as a map over samples."""
    import tensorflow as tf

    x, y = map(tf.Variable, columns(workload, folder))  # A constant would be copied into the graph.
    pixels, mirrored = tf.range(32), tf.constant(np.pad(np.arange(32, dtype=np.int32), 4, "reflect"))

    def make(indices: Any) -> tuple[Any, Any]:
        def starts(limit: int) -> Any:
            return tf.random.uniform((len(indices), 1), 0, limit, tf.int32)

        down, across = pixels + starts(9), tf.where(starts(2) > 0, pixels, 31 - pixels) + starts(9)
        images = tf.gather(tf.gather(x, indices), tf.gather(mirrored, down), axis=1, batch_dims=1)
        images = tf.gather(images, tf.gather(mirrored, across), axis=2, batch_dims=1)
        planes = (tf.cast(tf.transpose(images, (0, 3, 1, 2)), tf.float32) - MEAN[:, None, None]) / STD[:, None, None]
        band, stripe = (tf.cast((pixels - starts(25)) // 8 == 0, tf.float32) for _ in range(2))
        return planes * (1 - band[:, None, :, None] * stripe[:, None, None]), tf.gather(SMOOTHED, tf.gather(y, indices))

    order = (
        tf.data.Dataset.from_tensors(0).map(lambda _: tf.random.shuffle(tf.range(y.shape[0]))).rebatch(BATCH[workload])
    )
    batches = order.map(make, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return lambda _: (images for images, _ in batches)


def with_datasets(workload: str, folder: Path) -> Epoch:
    from datasets import IterableDataset

    rows = IterableDataset.from_parquet(files(folder, "parquet"), cache_dir=str(folder)).with_format("numpy")
    return lambda epoch: (batch["x"] for batch in rows.shuffle(epoch, buffer_size=10_000).iter(BATCH[workload]))


def drain(make: Callable[[str, Path], Epoch], workload: str, folder: Path, tick: Tick) -> None:
    epoch = make(workload, folder)
    for number in itertools.count(1):
        if (delivered := sum(map(len, epoch(number)))) != SAMPLES[workload]:
            raise RuntimeError(f"{delivered} of {SAMPLES[workload]} samples came")
        tick(delivered)


LOADERS = {
    "tf.data": (with_tf_data, "tensorflow"),
    "DataLoader": (with_dataloader, "torch"),
    "Grain": (with_grain, "grain"),
    "SPDL": (with_spdl, "spdl"),
    "datasets": (with_datasets, "datasets"),
    "gather and cast": (gather_and_cast, "numpy"),
    "fepipe": (with_fepipe, "fepipe"),
    "fepipe, fuse=False": (partial(with_fepipe, fuse=False), "fepipe"),
    "fepipe, min_size=180": (partial(with_fepipe, min_size=180), "fepipe"),
    "fepipe, Cache": (partial(with_fepipe, cache=True), "fepipe"),
}
FIELDS = {
    "small": ["tf.data", "DataLoader", "fepipe", "fepipe, fuse=False"],
    **{recipe: ["gather and cast", "fepipe"] for recipe in RECIPES},
    "photos": ["Grain", "DataLoader", "SPDL", "fepipe", "fepipe, min_size=180", "fepipe, Cache"],
    "custom": ["DataLoader", "fepipe"],
    "parquet": ["datasets", "fepipe"],
}
WORKLOADS = {
    workload: {name: Contender(partial(drain, LOADERS[name][0], workload), LOADERS[name][1]) for name in names}
    for workload, names in FIELDS.items()
}
