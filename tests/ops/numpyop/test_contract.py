"""What every public NumpyOp promises. A new op is found by itself, and fails here until it can be built."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, DataError
from fepipe.ops import numpyop as ops

COUNT = 7
SIZE = {"height": 12, "width": 14}
BOXES = {"bbox_in": "boxes", "bbox_params": "pascal_voc"}
# These mark a place in a Pipeline, and compute nothing from a sample alone.
MARKERS = {"Batch", "Cache", "Pack"}
# `check_op` starts a worker for these.
ADAPTATIONS = ("FDA", "HistogramMatching", "PixelDistributionAdaptation")
CALL_USERS_CODE = {"Calibrate", "LambdaOp", "RemoveIf", *ADAPTATIONS}
# As they are built here.
MOVE_THE_IMAGE_ALONE = {"Fuse", "LambdaOp", "RUA", "ShearX", "ShearY", "TranslateX", "TranslateY"}


def flipped(image):
    return image[::-1] if np.random.rand() < 0.5 else image


def is_empty(image):
    return not image.size


# The arguments of an op beyond its keys. A tuple stands for positional arguments, and then no keys are added.
ARGUMENTS = {
    **{name: {"reference_images": list(np.random.default_rng(0).random((2, 9, 8, 3)))} for name in ADAPTATIONS},
    "Affine": {"rotate": 30, "scale": (0.8, 1.2), "shear": 10, "translate": 0.1},
    "BBoxSafeRandomCrop": BOXES,
    "Binarize": {"threshold": 0.5},
    "Calibrate": {"calibration_fn": np.sqrt},
    "CenterCrop": SIZE,
    "Crop": {"x_min": 2, "y_min": 1, "x_max": 14, "y_max": 12},
    "CropAndPad": {"px": (-3, 3)},
    "CropNonEmptyMaskIfExists": SIZE,
    "Delete": ("mask",),
    "ElasticTransform": {"alpha_affine": 2},
    "Fuse": ([ops.GaussianNoise("x", "x"), ops.Flip(image_in="x")],),
    "Hadamard": {"n_classes": COUNT},
    "LambdaOp": {"fn": flipped},
    "LongestMaxSize": {"max_size": 30},
    "Normalize": {"mean": 0.5, "std": 0.2, "max_pixel_value": 2},
    "OneOf": (ops.Brightness("x", "x"), ops.Blur("x", "x")),
    "Onehot": {"num_classes": COUNT},
    "Pack": ("x", 8),
    "PadIfNeeded": {"min_height": 25, "min_width": 30},
    "PadSequence": {"max_len": 4, "truncate": True},
    "RUA": {"choices": "!Color"},  # Color has no meaning for five channels.
    "RandomCrop": SIZE,
    "RandomCropNearBBox": {"cropping_bbox_in": "box"},
    "RandomResizedCrop": SIZE,
    "RandomSizedBBoxSafeCrop": SIZE | BOXES,
    "RandomSizedCrop": SIZE | {"min_max_height": (8, 16)},
    "RemoveIf": (is_empty, True, "x"),
    "Repeat": (ops.CoarseDropout("x", "x", max_holes=1), 2),
    "Reshape": {"shape": (2, -1)},
    "Resize": SIZE,
    "SmallestMaxSize": {"max_size": 10},
    "Sometimes": (ops.RandomGamma("x", "x"),),
    "WordtoId": {"mapping": {"a": 1, "b": 2}},
}
# What "x" holds in sample `n`, for ops that take no image.
OTHER_INPUTS = {
    "Calibrate": lambda n, folder: np.float32([n / 9, 1 - n / 9]),
    "Hadamard": lambda n, folder: n,
    "Onehot": lambda n, folder: n,
    "PadSequence": lambda n, folder: list(range(n)),
    "ReadImage": lambda n, folder: str(folder / f"{n}.png"),
    "ReadArray": lambda n, folder: str(folder / f"{n}.npy"),
    "ReadMat": lambda n, folder: str(folder / f"{n}.mat"),
    "Tokenize": lambda n, folder: "a b " * (n + 1),
    "WordtoId": lambda n, folder: ["a", "b"] * (n + 1),
}
NEW_DTYPE = dict.fromkeys(("Binarize", "Minmax", "Normalize", "ToFloat"), "float32") | {"FromFloat": "uint16"}
NEW_AXES = {"ChannelTranspose", "ExpandDims", "Reshape"}
FORMS = {
    "rgb": ("uint8", (3,)),
    "grey": ("uint8", ()),
    "one channel": ("uint16", (1,)),
    "float": ("float32", (3,)),
    "five channels": ("float32", (5,)),
}
_NOT_COLOUR, _FIVE = {"grey", "one channel"}, {"five channels"}
# The forms that an op has no meaning for, and so must refuse.
REFUSED = {
    **dict.fromkeys(("CLAHE", "Color", "ColorJitter", "HueSaturationValue"), _FIVE),
    **dict.fromkeys(("ImageCompression", "ISONoise", "ToGray"), _FIVE),
    **dict.fromkeys(("RGBShift", "ToSepia", *ADAPTATIONS), _NOT_COLOUR | _FIVE),
    **dict.fromkeys(("RandomFog", "RandomRain", "RandomShadow", "RandomSnow", "RandomSunFlare"), _NOT_COLOUR | _FIVE),
    **dict.fromkeys(("ChannelDropout", "ChannelShuffle"), _NOT_COLOUR),
    "ChannelTranspose": {"grey"},
    "FromFloat": {"rgb", *_NOT_COLOUR},
}

PUBLIC = {name: getattr(ops, name) for name in ops.__all__}
NAMES = [name for name, op in PUBLIC.items() if isinstance(op, type) and issubclass(op, ops.NumpyOp)]
CASES = [(name, form) for name in NAMES if name not in MARKERS for form in (["rgb"] if name in OTHER_INPUTS else FORMS)]
ACCEPTED = [(name, form) for name, form in CASES if form not in REFUSED.get(name, ())]


def build(name):
    arguments = ARGUMENTS.get(name, () if name in MARKERS else {})
    if isinstance(arguments, tuple):
        return PUBLIC[name](*arguments)
    parameters = inspect.signature(PUBLIC[name].__init__).parameters
    keys = {"image_in": "x", "mask_in": "mask"} if "image_in" in parameters else {"inputs": "x", "outputs": "x"}
    return PUBLIC[name](**keys, **arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number in range(COUNT):
        Image.new("RGB", (5, 4), (number, 2, 3)).save(folder / f"{number}.png")
        np.save(folder / f"{number}.npy", np.eye(3) * number)
        savemat(folder / f"{number}.mat", {"x": np.eye(3) * number})
    return folder


def columns_for(name, form, folder):
    dtype, channels = FORMS[form]
    generator = np.random.default_rng(0)
    images = generator.random((COUNT, 18, 22, *channels)) * (1 if dtype == "float32" else np.iinfo(dtype).max)
    masks = np.zeros((COUNT, 18, 22), np.int32)
    masks[:, 2:6, 3:9], masks[:, 10:15, 12:20] = 1, 70000
    boxes = np.float32([[[3, 2, 9, 6, 0], [12, 10, 20, 15, 1]]] * COUNT)
    x = [OTHER_INPUTS[name](n, folder) for n in range(COUNT)] if name in OTHER_INPUTS else images.astype(dtype)
    return {"x": x, "mask": masks, "boxes": boxes, "box": boxes[:, 1, :4]}


def sample_for(name, form, folder):
    return {key: column[3] for key, column in columns_for(name, form, folder).items()}


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key, strict=True)


def as_lists(samples):
    return {key: [copy.deepcopy(sample[key]) for sample in samples] for key in samples[0]}


def through_pipeline(columns, op_list, batch_size, fuse=False):
    pipeline = fe.Pipeline(NumpyDataset(columns), batch_size=batch_size, ops=op_list, num_process=0, seed=5, fuse=fuse)
    batches = pipeline.get_results(num_steps=COUNT)
    return [
        {key: values[row] for key, values in batch.items()}
        for batch in (batches if isinstance(batches, list) else [batches])
        for row in range(len(batch["x"]))
    ]


def test_the_tables_name_only_ops_that_exist():
    assert {*ARGUMENTS, *OTHER_INPUTS, *NEW_DTYPE, *NEW_AXES, *REFUSED} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_the_op_is_documented_and_pickles(name):
    assert PUBLIC[name].__doc__
    assert repr(pickle.loads(pickle.dumps(build(name)))) == repr(build(name))


@pytest.mark.parametrize(("name", "form"), ACCEPTED)
def test_the_input_is_untouched_and_a_seed_repeats_even_after_pickling(name, form, folder):
    op, sample = build(name), sample_for(name, form, folder)
    first = copy.deepcopy(op.transform(sample, seed=1))
    op.transform(sample, seed=2)
    assert_same(sample, sample_for(name, form, folder))
    assert_same(first, op.transform(sample, seed=1))
    assert_same(first, pickle.loads(pickle.dumps(op)).transform(sample, seed=1))


@pytest.mark.parametrize(("name", "form"), [case for case in ACCEPTED if case[0] not in OTHER_INPUTS])
def test_dtype_and_channel_axis_are_kept(name, form, folder):
    sample = sample_for(name, form, folder)
    result = build(name).transform(sample, seed=1)
    assert result["x"].dtype == NEW_DTYPE.get(name, sample["x"].dtype)
    assert name in NEW_AXES or result["x"].shape[2:] == sample["x"].shape[2:]
    if "mask" in build(name).outputs:
        assert (result["mask"].dtype, result["mask"].shape) == (np.int32, result["x"].shape[:2])
        assert set(np.unique(result["mask"])) <= {0, 1, 70000}


@pytest.mark.parametrize(("name", "form"), [case for case in CASES if case not in ACCEPTED])
def test_a_form_with_no_meaning_is_refused(name, form, folder):
    with pytest.raises(DataError, match="needs"):
        build(name).transform(sample_for(name, form, folder))


@pytest.mark.parametrize("fuse", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize(("name", "form"), ACCEPTED)
@pytest.mark.slow
def test_a_sample_alone_equals_the_same_sample_in_a_batch(name, form, fuse, folder):
    columns = columns_for(name, form, folder)
    alone = through_pipeline(columns, [build(name)], 1)
    ragged = any(len({np.shape(sample[key]) for sample in alone}) > 1 for key in alone[0])
    together = through_pipeline(columns, [build(name), ops.Batch(collate_fn=as_lists) if ragged else None], 5, fuse)
    assert len(alone) == COUNT
    for first, second in zip(alone, together, strict=True):
        assert_same(first, second)
    np.testing.assert_equal(columns, columns_for(name, form, folder))


@pytest.mark.parametrize("form", ["one channel", "float"])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*MARKERS, *OTHER_INPUTS)])
@pytest.mark.slow
def test_byte_order_never_changes_a_result(name, form, folder):
    form = "float" if form in REFUSED.get(name, ()) else form
    columns = columns_for(name, form, folder)
    swapped = {key: values.astype(values.dtype.newbyteorder()) for key, values in columns.items()}
    results = [
        [
            build(name).transform({key: values[3] for key, values in each.items()}, seed=1),
            *through_pipeline(each, [build(name), ops.Batch(collate_fn=as_lists)], 5),
        ]
        for each in (columns, swapped)
    ]
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*MARKERS, *OTHER_INPUTS, "LambdaOp")])
@pytest.mark.slow
def test_evaluation_draws_nothing_and_keeps_what_training_always_does(name, folder):
    op, sample = build(name), sample_for(name, "float", folder)
    trained, (first, *others) = (
        [op.transform(sample, mode, seed=seed) for seed in range(12)] for mode in ("train", "eval")
    )
    for other in others:
        assert_same(first, other)
    if all(np.array_equal(result["x"], trained[0]["x"]) for result in trained):
        assert_same(first, trained[0])
    if len({result["x"].shape for result in trained}) == 1:
        assert (first["x"].shape, first["x"].dtype) == (trained[0]["x"].shape, trained[0]["x"].dtype)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in CALL_USERS_CODE)) for name in NAMES]
)
def test_it_passes_check_op(name, folder):
    op = build(name)
    if name == "Pack":
        with pytest.raises(ConfigError, match="runs only in a Pipeline"):
            fe.debug.check_op(op, {"x": [1, 2]})
        return
    takes_boxes = "bbox_in" in inspect.signature(PUBLIC[name].__init__).parameters
    if takes_boxes:
        op = PUBLIC[name](image_in="x", mask_in="mask", **ARGUMENTS.get(name, {}) | BOXES)
    for form in ["rgb"] if name in {*OTHER_INPUTS, *CALL_USERS_CODE} else {"rgb", "float"} - REFUSED.get(name, set()):
        sample = sample_for(name, form, folder)
        if name not in OTHER_INPUTS:  # A blur should be small beside the image.
            sample |= {key: sample[key].repeat(3, 0).repeat(3, 1) for key in ("x", "mask")}
            sample |= {"boxes": sample["boxes"] * np.float32([3, 3, 3, 3, 1]), "box": np.float32([30, 4, 62, 30])}
        if name in MOVE_THE_IMAGE_ALONE or "mask" in op.inputs:
            sample = {key: sample[key] for key in op.inputs}
        result = fe.debug.check_op(op, sample)
        assert result
        moves_pixels = "mask" in op.outputs and name != "MaskDropout"
        assert not moves_pixels or result.tests["alignment"].status == "passed"
