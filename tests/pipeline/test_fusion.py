import cProfile
import pstats
import random
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from pipeline_kit import bits, epoch, image_ops, images, output_of, script

import fepipe as fe
from fepipe.ops import numpyop as ops


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.slow
def test_fused_equals_unfused_bit_for_bit(dtype):
    for seed in range(100):
        rng = random.Random(f"{dtype}{seed}")
        side = rng.choice([1, 2, 7, 12, 12, 110])
        shape = (side, rng.choice([side, 5, 16]), *rng.choice([(), (1,), (3,), (3,), (5,)]))
        data, chain = images(7, shape, dtype, seed), image_ops(rng, shape, dtype, rng.randint(1, 7))
        size = rng.choice([1, 3, 7])
        fused, plain = (
            epoch(fe.Pipeline(data, batch_size=size, ops=chain, num_process=0, seed=seed, fuse=fuse))
            for fuse in (True, False)
        )
        assert bits(fused) == bits(plain), (seed, shape, chain)


def drawn_recipe(rng, channels):
    """Moves, holes and tone curves in any order, alone or under Sometimes and OneOf, on bytes and then on floats."""
    moves = [ops.HorizontalFlip, ops.VerticalFlip, ops.Flip, ops.Transpose, ops.RandomRotate90]
    curves = [ops.Brightness, ops.RandomBrightnessContrast, ops.RandomGamma, ops.InvertImg, ops.Solarize, ops.Posterize]
    makers = [
        *(partial(kind, image_in="x") for kind in moves),
        *(partial(kind, "x", "x") for kind in curves + [ops.RGBShift, ops.ChannelDropout] * (channels == 3)),
        partial(ops.Solarize, "x", "x", threshold=(50, 200)),
        partial(ops.Posterize, "x", "x", num_bits=[(2, 7), 3, (5, 6)] if channels == 3 else (2, 7)),
        partial(ops.MultiplicativeNoise, "x", "x", per_channel=True),
        partial(ops.CoarseDropout, "x", "x", max_holes=3, min_holes=0, max_height=4, min_height=1, fill_value=1),
    ]

    def one(depth=0):
        if depth == 2 or rng.random() < 0.4:
            return rng.choice(makers)()
        return ops.Sometimes(one(depth + 1)) if rng.random() < 0.5 else ops.OneOf(one(depth + 1), one(depth + 1))

    pad = ops.PadIfNeeded(13, 13, rng.choice([0, 1, 4]), 1, image_in="x")
    parts = [[one()] for _ in range(rng.randint(2, 6))] + [[pad, one(), ops.RandomCrop(9, 9, image_in="x")]]
    parts += [[ops.ToFloat("x", "x")]] * rng.randint(0, 1)
    rng.shuffle(parts)
    ending = [ops.Normalize("x", "x", mean=0.4, std=0.3, max_pixel_value=1), ops.ChannelTranspose("x", "x")]
    return [op for part in [*parts, ending[rng.randint(0, 2) :]] for op in part]


@pytest.mark.slow
def test_any_chain_of_moves_and_curves_is_one_pass_with_the_same_bits(monkeypatch):
    from fepipe.ops.numpyop import _kernels

    monkeypatch.setattr(_kernels, "pass_by_planes", planes := Mock(wraps=_kernels.pass_by_planes))
    monkeypatch.setattr(_kernels, "pass_by_pixels", pixels := Mock(wraps=_kernels.pass_by_pixels))
    for seed in range(150):
        rng = random.Random(seed)
        channels = rng.choice([1, 3, 3, 4, 7])
        data, chain = images(12, (10, 10, channels), "uint8", seed), drawn_recipe(rng, channels)
        before = planes.call_count + pixels.call_count
        fused, plain = (
            epoch(fe.Pipeline(data, batch_size=12, ops=chain, num_process=0, seed=seed, fuse=fuse))
            for fuse in (True, False)
        )
        assert bits(fused) == bits(plain), (seed, chain)
        assert planes.call_count + pixels.call_count == before + 1, (seed, chain)


@pytest.mark.parametrize("holes", [29, 30, 31, 32, 70])
def test_more_holes_than_one_pass_can_mark(holes):
    dropout = ops.CoarseDropout("x", "x", max_holes=holes, max_height=2, max_width=2, fill_value=7)
    chain = [ops.PadIfNeeded(24, 24, 0, 9, image_in="x"), dropout, ops.Flip(image_in="x"), ops.Brightness("x", "x")]
    fused, plain = (
        epoch(fe.Pipeline(images(5, (20, 20, 3)), batch_size=5, ops=chain, seed=0, fuse=fuse)) for fuse in (True, False)
    )
    assert bits(fused) == bits(plain)


@pytest.mark.parametrize(
    "spoiler",
    [
        ops.PadIfNeeded(20, 20, 0, 9, image_in="x"),
        ops.CoarseDropout("x", "x", fill_value=-9),
        ops.ChannelDropout("x", "x", fill_value=9),
        ops.ToFloat("x", "x", max_value=0.1),
        ops.Normalize("x", "x", max_pixel_value=1),
    ],
)
def test_a_fused_run_still_refuses_floats_that_have_left_their_scale(spoiler):
    chain = [ops.ToFloat("x", "x"), spoiler, ops.HorizontalFlip(image_in="x"), ops.Brightness("x", "x")]
    with pytest.raises(fe.errors.DataError, match=r"needs a float image in 0\.\.1"):
        epoch(fe.Pipeline(images(4), batch_size=4, ops=chain, fuse=True))


@pytest.mark.parametrize("last", [ops.InvertImg("x", "x"), ops.Solarize("x", "x")])
def test_a_fused_run_refuses_them_where_only_some_samples_have(last):
    some = ops.OneOf(ops.Normalize("x", "x", max_pixel_value=1), last)
    chain = [ops.ToFloat("x", "x"), some, ops.Brightness("x", "x")]
    with pytest.raises(fe.errors.DataError, match=r"needs a float image in 0\.\.1"):
        epoch(fe.Pipeline(images(16), batch_size=16, ops=chain, fuse=True, seed=0))


@pytest.mark.parametrize("shape", [(5,), (50,), (300,), (9, 30, 13), (70, 70, 3), (70, 70, 6)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_each_channel_of_a_long_row_or_a_large_image_gets_its_own_terms(shape, dtype):
    x = np.random.default_rng(0).integers(0, 256, (5, *shape)).astype(dtype)
    mean = np.linspace(1, 200, shape[-1], dtype=np.float32)
    is_inverted = dtype == "uint8" and len(shape) == 3
    chain = [ops.InvertImg("x", "x")] * is_inverted + [
        ops.Normalize("x", "x", mean=mean.tolist(), std=4, max_pixel_value=1)
    ]
    pipeline = fe.Pipeline(eval_data=fe.datasets.NumpyDataset({"x": x}), batch_size=5, ops=chain, fuse=True)
    assert np.array_equal(pipeline.get_results("eval")["x"], ((255 - x if is_inverted else x) - mean) / 4)


@pytest.mark.parametrize("layout", [np.asfortranarray, lambda x: x[:, ::-1, ::2], lambda x: x.astype(">u2"), list])
def test_a_fused_pass_reads_any_memory_layout_as_numpy_does(layout):
    x = layout(images(5, (6, 8, 3), "uint16")["x"])
    chain = [ops.VerticalFlip(image_in="x"), ops.Crop(1, 2, 4, 5, image_in="x"), ops.ChannelTranspose("x", "x")]
    batch = fe.Pipeline(fe.datasets.NumpyDataset({"x": x}), batch_size=5, ops=chain, fuse=True).get_results()
    assert np.array_equal(batch["x"], np.asarray(x)[:, ::-1][:, 2:5, 1:4].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
def test_a_fused_pass_reads_pixels_of_single_bytes_as_numpy_does(dtype, planar):
    """The sizes give one block of rows, several, and rows that are longer than a block."""
    for shape in [(1, 1, 2), (5, 7, 3), (70, 33, 3), (40, 40, 4), (3, 1100, 3), (6, 6, 5), (2, 3, 200)]:
        x = np.random.default_rng(0).integers(-128, 128, (3, *shape))
        x = x > 0 if dtype == "bool" else x.astype(dtype)
        chain = [ops.HorizontalFlip(image_in="x"), ops.ToArray("x", "x", dtype="float32")]
        chain += [ops.ChannelTranspose("x", "x")] * planar
        pipeline = fe.Pipeline(eval_data=fe.datasets.NumpyDataset({"x": x}), batch_size=3, ops=chain, fuse=True)
        expected = x[:, :, ::-1].astype(np.float32)
        assert np.array_equal(pipeline.get_results("eval")["x"], expected.transpose(0, 3, 1, 2) if planar else expected)


def test_a_long_chain_gives_the_same_bits_for_work_that_grows_with_its_length():
    def run(rounds, fuse):
        one = [ops.Sometimes(ops.HorizontalFlip(image_in="x")), ops.CoarseDropout("x", "x", max_holes=1, max_width=1)]
        chain = [*one, ops.Sometimes(ops.RandomGamma("x", "x"))] * rounds
        pipeline = fe.Pipeline(images(4), batch_size=4, ops=chain, num_process=0, seed=0, fuse=fuse)
        with cProfile.Profile() as profile:
            batches = epoch(pipeline)
        return bits(batches), pstats.Stats(profile).total_calls

    run(1, True)
    (_, short), (fused, long) = run(8, True), run(80, True)
    assert fused == run(80, False)[0]
    assert long < 12 * short


def test_a_key_that_is_read_midway_keeps_its_own_values():
    data = images(6)
    chain = [ops.HorizontalFlip(image_in="x", image_out="a"), ops.InvertImg("a", "b"), ops.VerticalFlip(image_in="a")]
    batch = fe.Pipeline(data, batch_size=6, ops=chain, fuse=True).get_results()
    assert np.array_equal(batch["x"], data["x"])
    assert np.array_equal(batch["a"], data["x"][:, ::-1, ::-1])
    assert np.array_equal(batch["b"], 255 - data["x"][:, :, ::-1])


def test_a_subclass_with_its_own_forward_is_run_and_not_fused():
    class Doubled(ops.ToFloat):
        def forward(self, data, state):
            return [2 * value for value in super().forward(data, state)]

    data = images(4)
    pipeline = fe.Pipeline(data, batch_size=4, ops=[ops.VerticalFlip(image_in="x"), Doubled("x", "x")], fuse=True)
    assert np.allclose(pipeline.get_results()["x"], data["x"][:, ::-1] / 127.5)
    assert "fused pass" not in pipeline.explain(verbose=False)


@pytest.mark.slow
def test_a_tiny_job_loads_no_framework_and_no_compiler(tmp_path):
    body = """
        data = NumpyDataset({"x": np.zeros((8, 6, 6, 3), "uint8")})
        pipeline = fe.Pipeline(data, batch_size=4, ops=[Sometimes(HorizontalFlip(image_in="x")), Normalize("x", "x")])
        pipeline.transform(data[0], "train"), pipeline.get_results(), list(pipeline("train"))
        print([name for name in ("torch", "tensorflow", "keras", "numba", "pandas") if name in sys.modules])
    """
    assert output_of(script(tmp_path, body)) == "[]"
