"""Image files as people have them."""

import io
import struct
import subprocess
import sys
import tracemalloc
import unicodedata
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, DataError, FepipeWarning, ShapeError
from fepipe.ops.numpyop import HorizontalFlip, ReadImage

NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
DEEP = np.uint16([[0, 300, 30000, 65535]])
IDS = np.uint8([[0, 1], [2, 255]])
PALETTE = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)
FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM"]


def encoded(picture, kind, **options):
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(
        file := io.BytesIO(), kind, **options
    )
    return file.getvalue()


def with_opencv(pixels, suffix):
    order = {3: [2, 1, 0], 4: [2, 1, 0, 3]}[pixels.shape[2]] if pixels.ndim == 3 else slice(None)
    return cv2.imencode(suffix, np.ascontiguousarray(pixels[..., order]))[1].tobytes()


def png(width, height, bits, colour_type, rows, **extra):
    """Write what Pillow cannot: any depth and colour type, or a header that lies."""
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **extra, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + tag.encode() + body + struct.pack(">I", zlib.crc32(tag.encode() + body))
        for tag, body in chunks.items()
    )


def paletted(indices):
    picture = Image.fromarray(indices)
    picture.putpalette(PALETTE.tobytes())
    return picture


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.fixture
def read(tmp_path):
    def read(content, **arguments):
        (tmp_path / "picture.jpg").write_bytes(content)  # Whatever it holds: the content decides the format.
        return ReadImage("x", "x", parent_path=tmp_path, **arguments).transform({"x": "picture.jpg"})["x"]

    return read


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("mode", ["RGB", "L", "1"])
def test_every_format_gives_pillows_pixels(read, kind, mode):
    content = encoded(Image.fromarray(NOISE).convert(mode), kind)
    colour, grey = read(content), read(content, color_flag="gray")
    assert (colour.dtype, colour.flags.c_contiguous, colour.flags.writeable) == (np.uint8, True, True)
    assert np.array_equal(colour, Image.open(io.BytesIO(content)).convert("RGB"))
    assert grey.shape == (64, 96, 1)
    assert np.abs(grey[..., 0].astype(int) - Image.fromarray(colour).convert("L")).max() <= 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}])
def test_jpeg_gives_opencvs_pixels(read, options):
    content = encoded(NOISE, "JPEG", **options)
    assert np.array_equal(read(content), cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_orientation_is_applied_unless_the_stored_layout_is_asked_for(read, kind, orientation):
    stored = Image.open(io.BytesIO(encoded(NOISE, kind))).copy()
    content = encoded(NOISE, kind, exif=exif(orientation))
    assert np.array_equal(read(content, apply_orientation=False), stored)
    stored.getexif()[274] = orientation
    assert np.array_equal(read(content), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_orientation_of_16_bit_files(read, kind, orientation):
    deep, plain = (encoded(NOISE[..., 0] * scale, kind, exif=exif(orientation)) for scale in (np.uint16(257), 1))
    for applied in (True, False):
        assert np.array_equal(read(deep, depth=8, apply_orientation=applied), read(plain, apply_orientation=applied))


def test_a_mask_drawn_upright_covers_its_patch_and_a_size_mismatch_names_both_files(tmp_path):
    stored, mask = np.zeros((20, 60, 3), np.uint8), np.zeros((60, 20), np.uint8)
    stored[:8, :16, 0], mask[:16, 12:] = 255, 1
    (tmp_path / "photo.jpg").write_bytes(encoded(stored, "JPEG", exif=exif(6), subsampling=0))
    (tmp_path / "mask.png").write_bytes(encoded(mask, "PNG"))
    sample, keys = {"x": "photo.jpg", "m": "mask.png"}, ("x", "m")
    result = ReadImage(keys, keys, parent_path=tmp_path, color_flag=("color", "mask")).transform(sample)
    assert np.array_equal(result["x"][..., :1] > 128, result["m"])
    with pytest.raises(ShapeError, match="photo.jpg' is 60 x 20 and .*mask.png' is 20 x 60"):
        ReadImage(keys, keys, parent_path=tmp_path, color_flag=(1, "mask"), apply_orientation=False).transform(sample)


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("TIFF", {}), ("BMP", {}), ("GIF", {"optimize": False})])
def test_a_palette_file_gives_ids_as_a_mask_and_colours_as_a_picture(read, kind, options):
    content = encoded(paletted(IDS), kind, **options)
    assert np.array_equal(read(content, color_flag="mask"), IDS[..., None])
    assert np.array_equal(read(content), PALETTE[IDS])


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (encoded(paletted(IDS), "PNG", transparency=0), IDS),
        (encoded(IDS, "PNG"), IDS),
        (encoded(np.dstack([IDS] * 3), "PNG"), IDS),
        (encoded(DEEP, "PNG"), DEEP),
        (encoded(np.int32([[-1, 70000]]), "TIFF"), np.int32([[-1, 70000]])),
        (encoded(IDS > 1, "PNG"), np.uint8(IDS > 1)),
        (png(4, 1, 2, 0, [bytes([0b00011011])]), np.uint8([[0, 1, 2, 3]])),
    ],
    ids=["transparent palette", "grey", "grey as RGB", "16-bit", "32-bit", "1-bit", "2-bit"],
)
def test_class_ids_survive(read, content, ids):
    np.testing.assert_array_equal(read(content, color_flag="mask"), ids[..., None], strict=True)


def test_masks_that_cannot_hold_ids_are_reported(read):
    with pytest.raises(DataError, match="holds colours"):
        read(encoded(NOISE, "PNG"), color_flag="mask")
    for content in (encoded(IDS, "JPEG"), encoded(IDS, "TIFF", compression="jpeg")):
        with pytest.raises(DataError, match="lossy.*Binarize"):
            read(content, color_flag="mask")


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pnm"])
@pytest.mark.parametrize("pixels", [DEEP, np.dstack([DEEP, DEEP[:, ::-1], DEEP // 2])], ids=["grey", "rgb"])
def test_16_bits_are_kept_or_scaled_and_never_clipped(read, suffix, pixels):
    content, rgb = with_opencv(pixels, suffix), np.broadcast_to(np.atleast_3d(pixels), (1, 4, 3))
    for depth in (16, "stored"):
        np.testing.assert_array_equal(read(content, depth=depth), rgb, strict=True)
    np.testing.assert_array_equal(read(content, color_flag=-1), np.atleast_3d(pixels), strict=True)
    assert np.array_equal(read(content, depth=8), rgb // 256)
    with pytest.raises(DataError, match="picture.jpg': it has 16 bits.*depth=16.*depth=8"):
        read(content)


@pytest.mark.parametrize("white", [1, 15, 100, 255, 1023])
@pytest.mark.parametrize("variant", ["P2", "P3", "P5", "P6"])
def test_a_pnm_is_scaled_by_its_own_white_except_as_a_mask(read, variant, white):
    levels = np.array([0, 1, white // 3, white], "u1" if white < 256 else ">u2")
    values = levels.repeat(3 if variant in ("P3", "P6") else 1)
    body = values.tobytes() if variant in ("P5", "P6") else " ".join(map(str, values)).encode()
    content = f"{variant}\n# 7 7\n4 1\n{white}\n".encode() + body
    expected = np.rint(levels / white * np.iinfo(levels.dtype).max)
    assert read(content, depth="stored").tolist() == [[[level] * 3 for level in expected]]
    assert read(content, color_flag="mask").ravel().tolist() == levels.tolist()


def test_a_one_bit_pnm_mask_gives_0_and_1_and_a_value_above_white_is_damage(read):
    assert read(encoded(IDS > 1, "PPM"), color_flag="mask")[..., 0].tolist() == [[0, 0], [1, 1]]
    with pytest.raises(DataError, match="200, above its stated maximum of 15"):
        read(b"P5 2 1 15\n\x00\xc8")


def test_mixed_depths_are_reported_once_or_brought_to_one(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(IDS, "PNG"))
    (tmp_path / "b.png").write_bytes(encoded(DEEP, "PNG"))
    op = ReadImage("x", "x", parent_path=tmp_path, depth="stored")
    op.transform({"x": "a.png"})
    with pytest.warns(FepipeWarning, match="a.png' is uint8 and .*b.png' is uint16"):
        op.transform({"x": "b.png"})
    op.transform({"x": "b.png"})
    assert ReadImage("x", "x", parent_path=tmp_path, depth=16).transform({"x": "a.png"})["x"].max() == 65535


def test_float_files_need_their_depth_kept(read):
    pixels = NOISE / np.float32(7)
    assert np.array_equal(read(with_opencv(pixels, ".tiff"), depth="stored"), pixels)
    with pytest.raises(DataError, match="float32.*depth='stored'"):
        read(with_opencv(pixels, ".tiff"))


ALPHA = np.uint8([[0] * 48 + [255] * 48] * 64)
INDICES = np.where(ALPHA, NOISE[..., 0] | 128, NOISE[..., 0] & 127)
TRANSPARENT = {
    "rgba": (encoded(np.dstack([NOISE, ALPHA]), "PNG"), NOISE),
    "tiff": (encoded(np.dstack([NOISE, ALPHA]), "TIFF"), NOISE),
    "webp": (encoded(np.dstack([NOISE, ALPHA]), "WEBP", lossless=True, exact=True), NOISE),
    "grey": (encoded(np.dstack([NOISE[..., 0], ALPHA]), "PNG"), NOISE[..., [0, 0, 0]]),
    "palette": (encoded(paletted(INDICES), "PNG", transparency=bytes(128)), PALETTE[INDICES]),
    "colour key": (encoded(NOISE * (ALPHA[..., None] > 0), "PNG", transparency=(0, 0, 0)), NOISE),
    "16-bit": (with_opencv(np.dstack([NOISE, ALPHA]) * np.uint16(257), ".png"), NOISE),
}


@pytest.mark.parametrize("case", TRANSPARENT)
def test_transparent_pixels_show_the_background(read, case):
    content, colours = TRANSPARENT[case]
    for arguments, behind in [({}, 255), ({"background": (10, 20, 30)}, (10, 20, 30))]:
        assert np.array_equal(read(content, depth=8, **arguments), np.where(ALPHA[..., None], colours, behind))
    assert np.array_equal(read(content, depth=8, keep_alpha=True)[..., 3], ALPHA)
    assert not read(content, depth=8, color_flag="gray", background=0)[:, :48].any()


def test_partial_alpha_blends_and_missing_alpha_is_opaque(read):
    picture = Image.fromarray(np.dstack([NOISE, NOISE[::-1, :, 0]]))
    expected = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    assert np.abs(read(encoded(picture, "PNG")).astype(int) - expected).max() <= 1
    assert np.array_equal(read(encoded(NOISE, "PNG"), keep_alpha=True), Image.fromarray(NOISE).convert("RGBA"))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_becomes_rgb(read, kind):
    result = read(encoded(Image.new("CMYK", (16, 16), (0, 255, 255, 51)), kind))
    assert np.abs(result.astype(int) - (204, 0, 0)).max() <= 2


def test_a_fourth_band_is_not_taken_for_alpha(read):
    bands = np.dstack([NOISE, NOISE[::-1, :, 0]])
    content = encoded(Image.frombytes("RGBX", (96, 64), bands.tobytes()), "TIFF")
    assert np.array_equal(read(content), NOISE)
    assert np.array_equal(read(content, color_flag="unchanged"), bands)


def test_an_animation_gives_its_first_frame(read):
    content = encoded(paletted(IDS), "GIF", save_all=True, append_images=[paletted(IDS[::-1])])
    assert np.array_equal(read(content), PALETTE[IDS])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0, 0.001, 0.01, 0.5, 0.95])
def test_a_truncated_file_is_an_error_that_names_it_and_the_op(read, kind, share):
    content = encoded(NOISE, kind)
    with pytest.raises(DataError, match=r"(?s)picture\.jpg.*(empty|cut short|none of).*ReadImage"):
        read(content[: int(len(content) * share)])


@pytest.mark.parametrize(
    "content",
    [encoded(NOISE, "JPEG"), encoded(NOISE, "JPEG", progressive=True), encoded(NOISE, "PNG"), TRANSPARENT["rgba"][0]],
    ids=["jpeg", "progressive", "png", "png with alpha"],
)
def test_a_file_with_its_middle_lost_is_an_error(read, content):
    with pytest.raises(DataError, match="damaged"):
        read(content[: len(content) // 2] + content[-500:])


@pytest.mark.parametrize("pixels", [NOISE, np.dstack([NOISE, ALPHA])], ids=["rgb", "rgba"])
def test_one_flipped_bit_in_a_png_is_an_error(read, pixels):
    content = bytearray(encoded(pixels, "PNG", compress_level=0))
    content[len(content) // 2] ^= 1
    with pytest.raises(DataError, match="damaged"):
        read(bytes(content))


def test_harmless_oddities_of_cameras_are_accepted(read):
    content = encoded(NOISE, "JPEG")
    trailer, padding = content + b"a video follows" * 9, content[:-2] + bytes(300) + content[-2:]
    stray_bytes = content.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    broken_exif = content[:2] + b"\xff\xe1\0\x10Exif\0\0nonsense" + content[2:]
    for odd in (trailer, padding, stray_bytes, broken_exif):
        assert np.array_equal(read(odd), read(content))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_pixel_limit_can_be_set(read, kind):
    assert read(encoded(NOISE, kind), max_pixels=64 * 96).shape == NOISE.shape
    with pytest.raises(DataError, match="96 x 64.*max_pixels"):
        read(encoded(NOISE, kind), max_pixels=64 * 96 - 1)


def test_huge_files_are_refused_before_memory_is_taken(read, tmp_path):
    jpeg = encoded(NOISE, "JPEG").replace(struct.pack(">HH", 64, 96), struct.pack(">HH", 60000, 60000), 1)
    with open(tmp_path / "huge.pgm", "wb") as file:
        file.write(b"P5 60000 60000 255 ")
        file.truncate(40 * 2**20)
    tracemalloc.start()
    try:
        for content in (jpeg, png(60000, 60000, 8, 2, [])):
            with pytest.raises(DataError, match="3,600,000,000 pixels"):
                read(content)
        with pytest.raises(DataError, match="3,600,000,000 pixels"):
            ReadImage("x", "x").transform({"x": tmp_path / "huge.pgm"})
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_pillows_own_limit_does_not_apply(read, monkeypatch):
    contents = [encoded(paletted(NOISE[..., 0]), kind) for kind in ("PNG", "BMP", "TIFF", "GIF")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for content in contents:
        assert np.array_equal(read(content), PALETTE[NOISE[..., 0]])


def test_paths_from_any_system_are_found(tmp_path):
    name = "données/猫/größe 1.png"
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_bytes(encoded(NOISE, "PNG"))
    windows, mac = name.replace("/", "\\"), unicodedata.normalize("NFD", name)
    for value in (name, windows, mac, name.encode(), np.str_(name), np.array(name), tmp_path / name):
        assert np.array_equal(ReadImage("x", "x", parent_path=tmp_path).transform({"x": value})["x"], NOISE)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("cat.jpg", "no such file. Did you mean 'Cat.png'"),
        ("dogs/a.jpg", "dogs' does not exist either"),
        ("Cat.png", "none of JPEG.*<html>"),
        (".", "Cannot read"),
        (float("nan"), "must be the path"),
        (NOISE, "must be the path of an image file, or the file.s content as bytes"),
    ],
)
def test_what_is_no_image_file_is_named(tmp_path, value, message):
    (tmp_path / "Cat.png").write_text("<html>Not found</html>")
    with pytest.raises(DataError, match=message):
        ReadImage("x", "x", parent_path=tmp_path).transform({"x": value})


@pytest.mark.parametrize(
    "wrong", [{"color_flag": "rgb"}, {"color_flag": (1, 0)}, {"depth": 12}, {"background": (1, 2)}, {"max_pixels": 0}]
)
def test_wrong_arguments_fail_when_the_op_is_made(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        ReadImage("x", "x", **wrong)


def test_a_pipeline_names_skips_and_finds_bad_files(tmp_path):
    content, paths = encoded(NOISE, "JPEG"), [str(tmp_path / f"{number}.jpg") for number in range(20)]
    for number in range(20):
        (tmp_path / f"{number}.jpg").write_bytes({12: content[: len(content) // 2], 13: b""}.get(number, content))

    def pipeline(**arguments):
        return fe.Pipeline(
            NumpyDataset({"x": paths}), batch_size=2, ops=ReadImage("x", "x"), num_process=0, **arguments
        )

    with pytest.raises(DataError, match=r"(?s)12\.jpg.*ReadImage.*(sample|index) 12"):
        pipeline().get_results(num_steps=10)
    with (
        pytest.warns(FepipeWarning, match=r"(?s)12\.jpg.*13\.jpg"),
        pipeline(on_error="skip")("train", shuffle=False) as batches,
    ):
        assert sum(len(batch["x"]) for batch in batches) == 18
    report = str(pipeline().scan(verbose=False))
    assert "12.jpg" in report
    assert "13.jpg" in report


def test_a_size_mismatch_that_a_later_op_meets_names_both_files(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(encoded(NOISE, "JPEG"))
    (tmp_path / "mask.png").write_bytes(encoded(IDS, "PNG"))
    dataset = NumpyDataset({"x": [str(tmp_path / "photo.jpg")], "m": [str(tmp_path / "mask.png")]})
    chain = [ReadImage("x", "x"), ReadImage("m", "m", color_flag="mask"), HorizontalFlip(image_in="x", mask_in="m")]
    with pytest.raises(ShapeError, match=r"(?s)photo\.jpg.*mask\.png"):
        fe.Pipeline(dataset, batch_size=1, ops=chain, num_process=0).get_results()


@pytest.mark.parametrize("channels", [2, 4])
def test_a_mask_painted_on_a_transparent_layer_is_not_read_as_empty(tmp_path, channels):
    layer, op = np.zeros((2, 2, channels), np.uint8), ReadImage("x", "x", parent_path=tmp_path, color_flag="mask")
    layer[0, 0, -1] = 255
    (tmp_path / "black").write_bytes(encoded(layer, "PNG"))
    with pytest.raises(DataError, match="transparency alone"):
        op.transform({"x": "black"})
    layer[0, 0, :-1] = 7
    (tmp_path / "grey").write_bytes(encoded(layer, "PNG"))
    assert op.transform({"x": "grey"})["x"].ravel().tolist() == [7, 0, 0, 0]


def test_only_a_lossy_webp_mask_is_refused(tmp_path):
    op = ReadImage("x", "x", parent_path=tmp_path, color_flag="mask")
    (tmp_path / "exact").write_bytes(encoded(IDS, "WEBP", lossless=True))
    np.testing.assert_array_equal(op.transform({"x": "exact"})["x"][..., 0], IDS)
    (tmp_path / "lossy").write_bytes(encoded(IDS // 64, "WEBP", xmp=b"odd"))
    with pytest.raises(DataError, match="lossy WebP"):
        op.transform({"x": "lossy"})


@pytest.mark.parametrize("chunk", [b"tEXt", b"IDAT"])
def test_a_png_chunk_longer_than_the_file_never_reaches_a_decoder(read, chunk):
    content = encoded(NOISE, "PNG")
    with pytest.raises(DataError, match="runs past the end"):
        read(content[:33] + struct.pack(">I", 2**29) + chunk + content[33:])


@pytest.mark.slow
def test_jpeg_is_read_where_simplejpeg_is_not_installed(read, tmp_path):
    content = encoded(NOISE, "JPEG", exif=exif(6))
    np.save(tmp_path / "expected.npy", read(content))
    (tmp_path / "half.jpg").write_bytes(content[: len(content) // 2])
    program = """
import sys
sys.modules["simplejpeg"] = None
import numpy as np, pytest
from fepipe.ops.numpyop import ReadImage
op = ReadImage("x", "x")
assert np.array_equal(op.transform({"x": "picture.jpg"})["x"], np.load("expected.npy"))
pytest.raises(ValueError, op.transform, {"x": "half.jpg"}).match("cut short")
assert "tifffile" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("padding", [0, 2**19], ids=["short", "long"])
def test_a_jpeg_whose_size_is_damaged_is_refused_in_little_memory(read, padding):
    content = encoded(NOISE, "JPEG").replace(struct.pack(">HH", 64, 96), struct.pack(">HH", 9000, 9000), 1)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="damaged"):
            read(content + bytes(padding))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
