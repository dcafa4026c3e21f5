"""Weather, and the ops that give an image the look of another."""

import colorsys

import numpy as np
import pytest
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from fepipe.errors import ConfigError, DataError
from fepipe.ops import numpyop as ops

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.uniform(0.3, 0.6, (24, 30, 3)).astype(np.float32)
OTHER = (RANDOM.uniform(0.3, 0.5, (24, 30, 3)) @ [[0.9, 0.2, 0], [0, 0.6, 0.3], [0.1, 0, 1]]).astype(np.float32)
GREY = np.full((60, 80, 3), 100, np.uint8)
WEATHER = ["RandomFog", "RandomRain", "RandomShadow", "RandomSnow", "RandomSunFlare"]
ADAPTATIONS = ["FDA", "HistogramMatching", "PixelDistributionAdaptation"]


def run(name, image, *given, seed=0, **arguments):
    return getattr(ops, name)("x", "x", *given, **arguments).transform({"x": image}, seed=seed)["x"]


@pytest.mark.parametrize("name", WEATHER + ADAPTATIONS)
def test_the_picture_follows_the_seed_and_not_the_dtype(name):
    given = [[OTHER]] * (name in ADAPTATIONS)
    levels = (IMAGE * 255).astype(np.uint8)
    first = run(name, levels, *given)
    assert np.abs(run(name, levels / np.float32(255), *given) * 255 - first).mean() < 0.5
    assert any((run(name, levels, *given, seed=seed) != first).any() for seed in (1, 2, 3))
    assert run(name, levels[:1, :1], *given).shape == (1, 1, 3)


def test_fog_whitens_unevenly_up_to_its_bound():
    shown = (255 - run("RandomFog", GREY, fog_coef_lower=0.5, fog_coef_upper=0.5, alpha_coef=0.2)) / 155
    assert 0.8**6 - 0.01 <= shown.min() < shown.max() - 0.1 < 0.8**2
    assert np.array_equal(run("RandomFog", GREY, alpha_coef=0), GREY)


def test_rain_falls_in_lines_of_its_colour_and_darkens():
    sharp = {"slant_lower": 0, "slant_upper": 0, "blur_value": 1, "drop_color": (200, 0, 0)}
    result = run("RandomRain", GREY, **sharp, brightness_coefficient=0.5)
    assert np.unique(result.reshape(-1, 3), axis=0).tolist() == [[50, 50, 50], [100, 0, 0]]
    wet = result[..., 0] == 100
    assert wet.sum(0)[wet.any(0)].min() >= 10
    amounts = [(run("RandomRain", GREY, **sharp, rain_type=kind) == 140).sum() for kind in ("drizzle", "heavy")]
    assert 3 * amounts[0] < amounts[1]


def test_shadows_halve_the_light_inside_their_region():
    result = run("RandomShadow", GREY, shadow_roi=(0.5, 0, 1, 0.25), num_shadows_lower=3, num_shadows_upper=3)
    assert np.unique(result).tolist() == [50, 100]
    assert (result[15:] == 100).all()
    assert (result[:, :40] == 100).all()


def test_snow_lightens_what_is_dark_and_keeps_its_hue():
    image = np.float32([[[0.3, 0.2, 0.1], [0.9, 0.5, 0.4]]])
    hue, lightness, saturation = colorsys.rgb_to_hls(*image[0, 0])
    expected = [colorsys.hls_to_rgb(hue, 2.5 * lightness, saturation), image[0, 1]]
    np.testing.assert_allclose(run("RandomSnow", image)[0], expected, atol=1e-5)


def test_a_flare_glows_at_its_place_and_has_its_discs_on_a_line():
    arguments = {"flare_roi": (0.25, 0.5, 0.25, 0.5), "src_radius": 9, "src_color": (255, 200, 0), "angle_upper": 0}
    result = run("RandomSunFlare", GREY, **arguments)
    assert result[30, 20].tolist() == [255, 200, 0]
    rows, columns = np.nonzero(result[..., 0] != 100)
    assert np.abs(rows - 30).max() < 9 < np.abs(columns - 20).max()


def test_matched_channels_have_the_references_values_in_their_own_order():
    result = run("HistogramMatching", IMAGE, ["other"], blend_ratio=(1, 1), read_fn={"other": OTHER}.get)
    order = IMAGE.reshape(-1, 3).argsort(0)
    in_order = np.take_along_axis(result.reshape(-1, 3), order, 0)
    np.testing.assert_allclose(in_order, np.sort(OTHER.reshape(-1, 3), 0), atol=1e-6)
    half = run("HistogramMatching", IMAGE, [OTHER], blend_ratio=(0.5, 0.5))
    np.testing.assert_allclose(half, (IMAGE + result) / 2, atol=1e-6)


def test_fda_swaps_the_low_amplitudes_and_no_phase():
    result = run("FDA", IMAGE, [OTHER], beta_limit=(0.1, 0.1))
    made, own, other = (np.fft.fftshift(np.fft.fft2(x[..., 1].astype(float))) for x in (result, IMAGE, OTHER))
    amplitudes = np.abs(own)
    amplitudes[10:15, 13:18] = np.abs(other[10:15, 13:18])
    np.testing.assert_allclose(made, own / np.abs(own) * amplitudes, atol=1e-4)


@pytest.mark.parametrize(("kind", "scaler"), [("standard", StandardScaler), ("minmax", MinMaxScaler), ("pca", None)])
def test_pixels_take_the_references_distribution(kind, scaler):
    result = run("PixelDistributionAdaptation", IMAGE, [OTHER], blend_ratio=(1, 1), transform_type=kind)
    made, own, other = (x.reshape(-1, 3) for x in (result, IMAGE, OTHER))
    if scaler:
        np.testing.assert_allclose(made, scaler().fit(other).inverse_transform(scaler().fit_transform(own)), atol=1e-5)
    else:
        np.testing.assert_allclose(np.cov(made.T), np.cov(other.T), atol=1e-6)
    flat = run("PixelDistributionAdaptation", GREY, [OTHER], blend_ratio=(1, 1), transform_type=kind)
    assert len(np.unique(flat.reshape(-1, 3), axis=0)) == 1


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("RandomFog", {"fog_coef_lower": 0.6, "fog_coef_upper": 0.5}, ConfigError, "fog_coef_upper .* at least 0.6"),
        ("RandomRain", {"rain_type": "havy"}, ConfigError, "Did you mean 'heavy'"),
        ("RandomRain", {"drop_color": 200}, ConfigError, r"drop_color must be \(r, g, b\)"),
        ("RandomShadow", {"shadow_roi": (0, 30, 60, 80)}, ConfigError, "shadow_roi must be a number from 0 to 1"),
        ("RandomSunFlare", {"flare_roi": (1, 0, 0, 1)}, ConfigError, "flare_roi must be"),
        ("FDA", {"reference_images": IMAGE}, ConfigError, "must be a list"),
        ("FDA", {"reference_images": ["a.png"]}, DataError, "pass a read_fn"),
        ("FDA", {"reference_images": [IMAGE * 255]}, DataError, "in 0..1, but 'reference image 0'"),
    ],
)
def test_bad_arguments(name, arguments, error, message):
    with pytest.raises(error, match=message):
        run(name, IMAGE, **arguments)
