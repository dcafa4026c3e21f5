"""Geometric ops on volumes, against NumPy's own indexing and against the same op on each slice."""

import numpy as np
import pytest

import fepipe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, ShapeError
from fepipe.ops import numpyop as ops

SCAN = np.random.default_rng(0).random((5, 6, 8, 2), np.float32)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.HorizontalFlip(image_in="x", plane=(1, 2)), SCAN[:, :, ::-1]),
        (ops.VerticalFlip(image_in="x", plane=(0, 1)), SCAN[::-1]),
        (ops.VerticalFlip(image_in="x", plane=(-2, 0)), SCAN[:, :, ::-1]),
        (ops.Transpose(image_in="x", plane=(0, 2)), SCAN.swapaxes(0, 2)),
        (ops.CenterCrop(2, 4, image_in="x", plane=(1, 2)), SCAN[:, 2:4, 2:6]),
        (
            ops.PadIfNeeded(7, 1, 0, 9, image_in="x", plane=(0, 1)),
            np.pad(SCAN, [(1, 1)] + [(0, 0)] * 3, constant_values=9),
        ),
    ],
)
def test_the_plane_names_the_axes(op, expected):
    np.testing.assert_array_equal(op.transform({"x": SCAN})["x"], expected)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(ops.RandomCrop, (3, 4)), (ops.RandomRotate90, ()), (ops.Resize, (9, 5)), (ops.Rotate, ()), (ops.Flip, ())],
)
def test_every_slice_moves_as_an_image_would(kind, arguments):
    scan = SCAN[:4, ..., :1]  # OpenCV interpolates two channels more coarsely than one or four.
    mask = (scan[..., 0] * 5).astype(np.int64)
    for seed in range(3):
        whole = kind(*arguments, image_in="x", mask_in="y", plane=(1, 2)).transform({"x": scan, "y": mask}, seed=seed)
        for depth in range(len(scan)):
            one = kind(*arguments, image_in="x", mask_in="y").transform({"x": scan[depth], "y": mask[depth]}, seed=seed)
            np.testing.assert_allclose(whole["x"][depth], one["x"], atol=1e-5)
            np.testing.assert_array_equal(whole["y"][depth], one["y"])


@pytest.mark.parametrize("plane", [None, (1, 2)])
def test_a_one_hot_volume_follows_its_scan_through_a_pipeline(plane):
    scans = np.arange(16 * 5 * 6 * 8, dtype=np.float32).reshape(16, 5, 6, 8)
    keys = {"image_in": "x", "mask_in": "y", "plane": plane}
    steps = [ops.Sometimes(ops.HorizontalFlip(**keys)), ops.RandomCrop(4, 4, **keys), ops.RandomRotate90(**keys)]
    data = NumpyDataset({"x": scans, "y": np.stack([scans, -scans], -1)})
    batch = fepipe.Pipeline(data, batch_size=16, ops=steps, seed=0).get_results()
    assert batch["x"].shape == ((16, 4, 4, 8) if plane is None else (16, 5, 4, 4))
    np.testing.assert_array_equal(batch["y"], np.stack([batch["x"], -batch["x"]], -1))
    flips = fepipe.Pipeline(data, batch_size=16, ops=steps[:1], seed=0).get_results()["x"]
    assert set(np.diff(flips, axis=2 if plane is None else 3)[:, 0, 0, 0] > 0) == {True, False}


def test_a_thin_volume_is_not_taken_for_channels():
    thin = np.arange(3 * 16 * 16).reshape(3, 16, 16)
    np.testing.assert_array_equal(ops.VerticalFlip(image_in="x", plane=(0, 1)).transform({"x": thin})["x"], thin[::-1])


def test_unclear_axes_are_refused():
    for sample in ({"x": SCAN, "y": SCAN}, {"x": SCAN[0], "y": SCAN}):
        with pytest.raises(ShapeError, match=r"plane=\(0, 1\) for"):
            ops.HorizontalFlip(image_in="x", mask_in="y").transform(sample)
    for plane in ((1, 4), (3, -1)):
        with pytest.raises(ShapeError, match="must name two axes of 'x'"):
            ops.HorizontalFlip(image_in="x", plane=plane).transform({"x": SCAN})
    with pytest.raises(ConfigError, match="plane must be a pair"):
        ops.HorizontalFlip(image_in="x", plane=1)
    with pytest.raises(ConfigError, match="image_in and mask_in alone"):
        ops.CenterCrop(2, 2, image_in="x", keypoints_in="k", plane=(0, 1))
