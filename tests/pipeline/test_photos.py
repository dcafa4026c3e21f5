"""JPEG files that are decoded only as far as a crop needs, or at a reduced size."""

import io
import random

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image
from pipeline_kit import bits

import fepipe as fe
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops import numpyop as ops

SAMPLINGS = [getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}") for name in (411, 420, 422, 440, 444)]


def photo(rng, height=None, width=None):
    shape = (height or rng.randint(40, 90), width or rng.randint(40, 90), rng.choice([1, 3, 3, 3]))
    options = {
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: rng.choice(SAMPLINGS),
        cv2.IMWRITE_JPEG_PROGRESSIVE: rng.randint(0, 1),
        cv2.IMWRITE_JPEG_RST_INTERVAL: rng.choice([0, 0, 3]),
        cv2.IMWRITE_JPEG_QUALITY: rng.choice([30, 95]),
    }
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, shape, np.uint8)
    return cv2.imencode(".jpg", pixels, [number for option in options.items() for number in option])[1].tobytes()


def turned(content):
    exif = Image.Exif()
    exif[274] = 3
    Image.open(io.BytesIO(content)).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def pipeline_of(files, chain, **settings):
    data = [{"x": file} for file in files]
    return fe.Pipeline(data, data, batch_size=4, ops=chain, num_process=0, seed=0, **settings)


@pytest.fixture
def decoded_rows(monkeypatch):
    rows, decode = [], simplejpeg.decode_jpeg

    def counting(*arguments, **keywords):
        rows.append(len(pixels := decode(*arguments, **keywords)))
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", counting)
    return rows


@pytest.mark.parametrize(
    "crop",
    [
        ops.RandomCrop(9, 30, image_in="x"),
        ops.CenterCrop(17, 17, image_in="x"),
        ops.Crop(2, 3, 30, 16, image_in="x"),
        ops.RandomResizedCrop(24, 24, (0.05, 0.3), interpolation=4, image_in="x"),
        ops.RandomSizedCrop((5, 30), 24, 24, image_in="x"),
    ],
    ids=lambda op: type(op).__name__,
)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_crop_has_fewer_rows_decoded_for_the_same_bits(crop, mode, decoded_rows):
    rng = random.Random(f"{type(crop).__name__}{mode}")
    files = [*(photo(rng) for _ in range(30)), turned(photo(rng))]
    chain = [ops.ReadImage("x", "x", color_flag=rng.choice(["color", "gray"])), crop]
    quick, plain = pipeline_of(files, chain), pipeline_of(files, chain, fuse=False)
    for epoch in (1, 2, 3):
        decoded_rows.clear()
        found = bits(list(quick(mode, epoch)))
        fewer = sum(decoded_rows)
        assert found == bits(list(plain(mode, epoch)))
        whole = sum(decoded_rows) - fewer
        assert fewer == whole if epoch == 1 else fewer < 0.95 * whole


def test_an_image_that_is_kept_beside_its_crop_is_whole():
    content = photo(random.Random(0))
    cropped = pipeline_of([content] * 4, [ops.ReadImage("x", "x"), ops.Crop(0, 0, 5, 5, image_in="x")])
    kept = pipeline_of([content] * 4, [ops.ReadImage("x", "x"), ops.Crop(0, 0, 5, 5, image_in="x", image_out="part")])
    cropped.get_results()
    assert (kept.get_results()["x"] == simplejpeg.decode_jpeg(content)).all()


def test_damage_below_the_crop_is_refused_even_in_a_file_that_was_sound(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 64, 3), np.uint8)).save(path := tmp_path / "a.jpg")
    pipeline = pipeline_of([str(path)] * 4, [ops.ReadImage("x", "x"), ops.Crop(0, 0, 8, 8, image_in="x")])
    pipeline.get_results()
    content = path.read_bytes()
    path.write_bytes(content[:-300] + b"\xff\xd9" + content[-298:])
    for _ in range(2):
        with pytest.raises(DataError, match="cut short or damaged"):
            pipeline.get_results()


def test_a_crop_that_does_not_fit_gets_the_blame():
    pipeline = pipeline_of(
        [photo(random.Random(0))] * 4, [ops.ReadImage("x", "x"), ops.CenterCrop(99, 9, image_in="x")]
    )
    for _ in range(2):
        with pytest.raises(ShapeError, match="The crop needs an image at least 99 high"):
            pipeline.get_results()


@pytest.mark.parametrize(("min_size", "factor"), [(51, 1), (50, 2), (26, 2), (25, 4), (12, 8), (1, 8)])
def test_min_size_shrinks_as_pillow_does(min_size, factor):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (101, 150, 3), np.uint8)).save(
        file := io.BytesIO(), "JPEG"
    )
    expected = Image.open(file)
    expected.draft("RGB", (150 // factor, 101 // factor))
    read = ops.ReadImage("x", "x", min_size=min_size)
    assert expected.height == -(-101 // factor)
    assert np.array_equal(read.transform({"x": file.getvalue()})["x"], expected)
    with pytest.raises(DataError, match="cut short or damaged"):
        read.transform({"x": file.getvalue()[:-500]})


def test_min_size_is_refused_beside_a_mask():
    with pytest.raises(ConfigError, match="masks would not fit"):
        ops.ReadImage(("x", "y"), ("x", "y"), color_flag=("color", "mask"), min_size=100)
