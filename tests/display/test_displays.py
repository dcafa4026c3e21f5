import io
import re
import subprocess
import sys
import types

import numpy as np
import pytest
from matplotlib import colormaps, pyplot
from matplotlib.figure import Figure
from PIL import Image

import fepipe as fe
from fepipe.backends import to_tensor
from fepipe.datasets import NumpyDataset
from fepipe.display import BatchDisplay, GridDisplay, ImageDisplay, visualize_logs
from fepipe.errors import ConfigError, DataError, FepipeWarning, ShapeError
from fepipe.ops.numpyop import ChannelTranspose, Resize

RED, GREEN, BLUE, MAGENTA = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 0, 255)
BLACK = np.zeros((20, 20), "uint8")
FIRST, SECOND = (255 * np.array(colormaps["tab10"](n)[:3]) for n in range(2))


def pixels(display):
    return np.asarray(Image.open(io.BytesIO(display._repr_png_())).convert("RGB")).astype(int)


def where(picture, colour):
    return np.argwhere(np.abs(picture - colour).max(-1) <= 2)


def centre_in_image(picture, colour):
    """The middle of a colour, as (x, y) in a black image of 20 x 20 pixels with no text around it."""
    black, found = where(picture, (0, 0, 0)), where(picture, colour)
    middle = (found.min(0) + found.max(0)) / 2
    return ((middle - black.min(0)) / np.ptp(black, axis=0) * 20 - 0.5)[::-1]


def flat(colour, size=(6, 8)):
    return np.full((*size, 3), colour, "uint8")


@pytest.fixture
def figures(monkeypatch):
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *args, **kw: (saved.append(self), save(self, *args, **kw)))
    return saved


def texts(figure):
    return {text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))}


def red_then_blue():
    return np.concatenate([flat(RED), flat(BLUE)], 1)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: x.astype("float16"),
        lambda x: x.astype("uint16") * 257,
        lambda x: x / 60 - 2,
        lambda x: (x / 127.5 - 1) * 1e308,
        lambda x: x > 0,
        lambda x: x.transpose(2, 0, 1),
        lambda x: np.dstack([x, np.full(x.shape[:2], 255, "uint8")]),
    ],
)
def test_every_dtype_range_and_layout_gives_the_same_picture(convert):
    expected = pixels(ImageDisplay(red_then_blue()))
    assert where(expected, RED)[:, 1].max() < where(expected, BLUE)[:, 1].min()
    np.testing.assert_array_equal(pixels(ImageDisplay(convert(red_then_blue()))), expected)


def test_tensors_are_drawn_as_arrays_are(backend):
    images, labels = np.random.default_rng(0).random((2, 4, 3, 3), "float32"), np.array([7, 8])
    tensor = to_tensor(images, "torch" if backend == "torch" else "tf")
    text = to_tensor(labels, "torch" if backend == "torch" else "tf")
    if backend == "torch":
        tensor = tensor.permute(0, 3, 1, 2).requires_grad_()
    np.testing.assert_array_equal(pixels(BatchDisplay(tensor, text)), pixels(BatchDisplay(images, ["7", "8"])))


def test_dim_images_stay_dim_but_class_ids_can_be_seen():
    assert len(where(pixels(ImageDisplay(flat((40, 10, 10)))), (40, 10, 10))) > 10_000
    assert len(where(pixels(ImageDisplay(np.array([[0, 1, 2]], "uint8"))), (128, 128, 128))) > 1000


def test_non_finite_pixels_are_marked_and_counted(figures):
    image = np.zeros((20, 20))
    image[4, 15], image[5, 15] = np.nan, np.inf
    assert len(where(pixels(ImageDisplay(image)), MAGENTA)) == pytest.approx(2 * 11 * 11, rel=0.1)
    assert "2 NaN or inf" in texts(figures[0])
    assert len(where(pixels(ImageDisplay(np.full((4, 4, 3), np.nan))), MAGENTA)) > 40_000


def test_masks_boxes_and_keypoints_lie_on_their_pixels():
    mask = np.zeros((20, 20))
    mask[2:7, 10:15] = 1
    for masks in (mask, mask[None], mask[..., None], [mask, 0 * mask], np.dstack([mask, 0 * mask])):
        assert centre_in_image(pixels(ImageDisplay(BLACK, masks=masks)), 0.6 * FIRST) == pytest.approx((12, 4), abs=0.2)
    for marks in ({"bboxes": [(10, 2, 5, 5)]}, {"bboxes": [(10, 2, 5, 5), (0, 0, 0, 0)]}, {"keypoints": (12, 4)}):
        assert centre_in_image(pixels(ImageDisplay(BLACK, **marks)), FIRST) == pytest.approx((12, 4), abs=0.2)
    soft = pixels(ImageDisplay(BLACK, masks=0.1 + 0.2 * mask, mask_threshold=0.2))
    assert centre_in_image(soft, 0.6 * FIRST) == pytest.approx((12, 4), abs=0.2)


def test_a_class_keeps_its_colour_where_another_is_absent():
    assert len(where(pixels(ImageDisplay(masks=2 * np.tri(20, dtype=int))), 0.6 * SECOND)) > 10_000


def test_labels_and_text_are_written_as_given(figures):
    masks = (np.stack([np.eye(20), np.tri(20)])[None], ["line", "half"])
    points = (np.array([[[3, 3]]]), [["nose"]])
    pixels(BatchDisplay(BLACK[None], [b"$5_^ or $6"], masks, [[(1, 1, 5, 5, "cat")]], points, "Title"))
    assert texts(figures[0]) >= {"$5_^ or $6", "line", "half", "cat", "nose", "Title"}


def test_a_grid_has_samples_down_and_columns_across():
    picture = pixels(GridDisplay([BatchDisplay([flat(RED), flat(GREEN)]), BatchDisplay([flat(BLUE), flat(MAGENTA)])]))
    red, green, blue = (where(picture, colour).mean(0) for colour in (RED, GREEN, BLUE))
    assert green[0] > red[0] == pytest.approx(blue[0], abs=1)
    assert blue[1] > red[1] == pytest.approx(green[1], abs=1)


def test_inspection_draws_stages_of_different_sizes(tmp_path, figures):
    data = NumpyDataset({"x": red_then_blue()[None]})
    pipeline = fe.Pipeline(data, ops=[Resize(30, 10, image_in="x"), ChannelTranspose("x", "x")], num_process=0)
    pipeline.inspect(data[0]).show(tmp_path / "stages.png")
    assert [axes.images[0].get_size() for axes in figures[0].axes] == [(6, 16), (30, 10), (30, 10)]


@pytest.mark.parametrize(
    ("name", "saved", "start"),
    [
        ("a.PNG", "a.PNG", b"\x89PNG"),
        ("new/a", "new/a.png", b"\x89PNG"),
        ("a.svg", "a.svg", b"<?xml"),
        ("a.pdf", "a.pdf", b"%PDF"),
        ("a.html", "a.html", b"<!DOCTYPE html>"),
    ],
)
def test_the_ending_chooses_the_format(tmp_path, name, saved, start):
    ImageDisplay(BLACK).show(tmp_path / name)
    assert (tmp_path / saved).read_bytes().startswith(start)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(b"old")
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ImageDisplay(BLACK).show(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.slow
def test_saving_loads_neither_pyplot_nor_a_framework(tmp_path):
    code = (
        "import sys; from fepipe.display import ImageDisplay; ImageDisplay([[0, 1]]).show('a.png', False);"
        "print({'matplotlib.pyplot', 'torch', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"


def test_without_a_screen_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(pyplot, "get_backend", lambda: "agg")
    with pytest.warns(FepipeWarning, match="save_path="):
        ImageDisplay(BLACK).show()


def test_a_screen_gets_a_window(monkeypatch):
    shown = []
    pyplot.switch_backend("agg")
    monkeypatch.setattr(pyplot, "get_backend", lambda: "TkAgg")
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()))
    ImageDisplay(BLACK, title="here").show()
    pyplot.close()
    assert "here" in texts(shown[0])


def test_a_notebook_gets_a_png(monkeypatch):
    display, shown = ImageDisplay(BLACK), []
    expected = display._repr_png_()
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(Image=bytes, display=shown.append))
    display.show()
    assert shown == [expected]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ImageDisplay(), ConfigError, "needs an image"),
        (lambda: ImageDisplay(np.zeros((2, 8, 8, 3))), ShapeError, r"\(2, 8, 8, 3\).*BatchDisplay"),
        (lambda: ImageDisplay("cat.png"), DataError, "ReadImage"),
        (lambda: ImageDisplay(BLACK, masks=np.ones((5, 5))), ShapeError, r"\(5, 5\).*\(20, 20\)"),
        (lambda: ImageDisplay(BLACK, bboxes=[(1, 2, 3)]), ShapeError, "width, height"),
        (lambda: ImageDisplay(BLACK, keypoints=([(1, 2)], ["a", "b"])), ShapeError, "1 keypoints, but 2 labels"),
        (lambda: ImageDisplay(BLACK, color_map="grays"), ConfigError, "color_map"),
        (lambda: ImageDisplay(BLACK).show("a.docx"), ConfigError, r"\.png"),
        (lambda: BatchDisplay([BLACK], text=[1, 2]), ShapeError, "'image': 1, 'text': 2"),
        (lambda: BatchDisplay(text="one"), ShapeError, "batch axis"),
        (lambda: GridDisplay([BLACK]), ConfigError, "ImageDisplays"),
        (lambda: GridDisplay([ImageDisplay(BLACK), BatchDisplay(text=[1, 2])]), ShapeError, r"\[1, 2\]"),
        (lambda: visualize_logs(None), ConfigError, "summary='name'"),
        (lambda: visualize_logs(fe.Summary("empty")), DataError, "nothing to plot"),
        (lambda: visualize_logs(logged("a"), include_metrics="acuracy"), ConfigError, "Did you mean 'accuracy'"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def logged(name):
    summary = fe.Summary(name)
    summary.history["train"].update(total_loss={20: 1.0, 1: 4.0, 10: 0.0, 30: np.nan}, epoch={30: 1}, note={1: "text"})
    summary.history["eval"].update({"accuracy": {30: np.array(0.5)}, "accuracy|a": {30: 0.25}, "matrix": {30: BLACK}})
    return summary


def curves(figure):
    return {(axes.get_title(), line.get_label()): line.get_xydata() for axes in figure.axes for line in axes.lines}


def test_logs_get_a_panel_for_each_number_and_a_curve_for_each_run(tmp_path, figures):
    visualize_logs([logged("one"), logged("two")], tmp_path / "logs.png")
    drawn = curves(figures[0])
    assert [axes.get_title() for axes in figures[0].axes] == ["accuracy", "total_loss"]
    np.testing.assert_array_equal(drawn["total_loss", "two train"], [[1, 4], [10, 0], [20, 1], [30, np.nan]])
    np.testing.assert_array_equal(drawn["accuracy", "one eval a: 0.25"], [[30, 0.25]])
    assert ("total_loss", "not finite at step 30") in drawn


def test_logs_are_chosen_renamed_and_smoothed(tmp_path, figures):
    visualize_logs(logged("a"), tmp_path, smooth_factor=1, pretty_names=True, ignore_metrics={"accuracy"})
    visualize_logs(logged("a"), tmp_path, include_metrics="epoch")
    assert [[axes.get_title() for axes in figure.axes] for figure in figures] == [["Total Loss"], ["epoch"]]
    middle = np.average([4, 0, 1], weights=np.exp([-0.5, 0, -0.5]))
    assert curves(figures[0])["Total Loss", "train"][1, 1] == pytest.approx(middle)


def test_a_detectors_boxes_show_class_and_score_in_the_colour_of_their_class(tmp_path):
    def labels(rows, **settings):
        BatchDisplay([BLACK], bboxes=np.array([rows]), **settings).show(tmp_path / "boxes.svg", verbose=False)
        return re.findall(r"<!-- (.+) -->", (tmp_path / "boxes.svg").read_text())

    found = [(2, 2, 5, 5, 1, 0.876, 1), (9, 9, 5, 5, 1, 0.2, 1), (2, 9, 5, 5, 0, 0.9, 0), [-1] * 7]
    assert labels(found) == ["1 0.88", "1 0.20"]
    assert labels(found, class_names=["cat", "dog"], min_score=0.5) == ["dog 0.88"]
    assert labels([row[:6] for row in found], class_names={0: "cat"}, min_score=0.5) == ["1 0.88", "cat 0.90"]
    assert labels([(2, 2, 5, 5, 1, 0, 25), (9, 9, 5, 5, 0, 1, 25)], min_score=0.5) == ["1", "0 crowd"]
    picture = pixels(ImageDisplay(BLACK, bboxes=found))
    assert len(where(picture, SECOND)) and not len(where(picture, FIRST))


def test_the_visibility_of_keypoints_is_no_label_and_hides_those_that_are_not_labelled(tmp_path):
    ImageDisplay(BLACK, keypoints=np.array([[4, 4, 2], [7, 2, 1], [0, 0, 0]], "f")).show(tmp_path / "coco.png")
    ImageDisplay(BLACK, keypoints=[(4, 4), (7, 2)]).show(tmp_path / "plain.png")
    assert (tmp_path / "coco.png").read_bytes() == (tmp_path / "plain.png").read_bytes()
