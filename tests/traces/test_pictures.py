import numpy as np
import pytest
from PIL import Image
from trace_kit import scoring, small_model, small_run

from fepipe import display
from fepipe.errors import ConfigError, FepipeWarning
from fepipe.traces import BatchDisplay, GridDisplay, ImageSaver, ImageViewer, Trace

IMAGES = np.random.default_rng(0).random((5, 4, 4, 3)).astype("f")


class Draws(Trace):
    def __init__(self, value):
        super().__init__(outputs="picture", mode="!train")
        self.value = value

    def on_epoch_end(self, data):
        data.write_without_log("picture", self.value(self.system))


def pixels(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize("value", [display.ImageDisplay(IMAGES[0]), IMAGES[0]], ids=["display", "array"])
def test_image_saver_writes_what_the_display_would(tmp_path, value):
    scoring([ImageSaver("picture", tmp_path), Draws(lambda _: value)], {"x": [1]})
    display.ImageDisplay(IMAGES[0]).show(tmp_path / "expected.png")
    np.testing.assert_array_equal(pixels(tmp_path / "picture_test_epoch_1.png"), pixels(tmp_path / "expected.png"))


def test_image_saver_draws_a_summary_each_epoch(tmp_path):
    small_run(small_model("torch"), [ImageSaver("picture", tmp_path), Draws(lambda s: s.summary)], 2).fit("run")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"picture_eval_epoch_{n}.png" for n in (1, 2)]


def test_a_picture_that_cannot_be_shown_or_found_is_reported(tmp_path):
    with pytest.warns(FepipeWarning, match="no screen"):
        scoring([ImageViewer("picture"), Draws(lambda _: IMAGES)], {"x": [1]})
    with pytest.warns(FepipeWarning, match="use the BatchDisplay"):
        scoring([ImageSaver("x", tmp_path)], {"x": IMAGES})


def test_a_grid_draws_the_first_samples_of_the_first_batch(backend, tmp_path):
    masks, names = (IMAGES[..., 0] > 0.5).astype(int), list("abcde")
    data = {"x": IMAGES.transpose(0, 3, 1, 2) if backend == "torch" else IMAGES, "mask": masks, "name": names}
    columns = [BatchDisplay("x", "name"), BatchDisplay("x", masks=("mask", ["cat"]), title="truth")]
    scoring([GridDisplay(columns, 2, save_dir=tmp_path, file_format="png")], data, 3, backend)
    (path,) = tmp_path.iterdir()
    assert path.name == "grid_test_epoch_1_batch_1.png"
    left = display.BatchDisplay(IMAGES[:2], names[:2], title="x")
    right = display.BatchDisplay(IMAGES[:2], masks=(masks[:2], ["cat"]), title="truth")
    display.GridDisplay([left, right]).show(tmp_path / "expected.png")
    np.testing.assert_array_equal(pixels(path), pixels(tmp_path / "expected.png"))


@pytest.mark.parametrize(
    ("frequency", "places"), [(None, [(1, 1), (1, 2), (2, 1), (2, 3)]), ("5s", [(1, 1), (2, 2)]), ("2e", [(2, 1)])]
)
def test_batches_are_drawn_at_the_frequency(tmp_path, frequency, places):
    trace = BatchDisplay(text="y", batch_limit=1, frequency=frequency, save_dir=tmp_path, mode="train")
    small_run(small_model("torch"), [trace], 2).fit()
    assert sorted(p.name for p in tmp_path.iterdir()) == [f"y_train_epoch_{e}_batch_{b}.html" for e, b in places]


def test_the_traces_are_told_from_the_displays_of_the_same_name():
    with pytest.raises(ConfigError, match="fepipe.display.BatchDisplay"):
        BatchDisplay(IMAGES)
    with pytest.raises(ConfigError, match="fepipe.traces.BatchDisplay"):
        GridDisplay([display.BatchDisplay(IMAGES)])
