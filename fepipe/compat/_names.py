"""Which of fepipe's objects stands under each of FastEstimator's names. Nothing here imports any of them."""

import re
from collections import defaultdict

ROOT = "fastestimator"
VERSION = "1.7.0"
_STOCK = """cifair10 cifair100 cifar100 cub200 em_3d horse2zebra imdb_review mitmovie_ner montgomery nih_chestxray
omniglot penn_treebank svhn svhn_cropped tednmt wikitext_103"""

# Each row is a package of FastEstimator, a module of fepipe, and the names that the first takes from the second.
# "Name@file" gives the module that also holds the name, where that is not the name in snake case. A leading "@file"
# does so for the whole row, and "@" alone means that there is none. "Name=other" gives fepipe's word for it.
_ROWS = (
    ("", "compat._wrappers", "Estimator Pipeline build@network record_history@estimator"),
    ("", "", "Network enable_deterministic@estimator"),
    ("architecture.pytorch", "architectures.torch", "LeNet@lenet ResNet9@resnet9 UNet@unet"),
    ("architecture.tensorflow", "architectures.tensorflow", "ResNet9@resnet9 UNet@unet"),
    ("architecture.tensorflow", "compat._quirks", "LeNet@lenet"),
    (
        "backend",
        "backends",
        """abs argmax cast check_nan clip_by_value concat
        convert_tensor_precision dice_score exp expand_dims feed_forward flip focal_loss gather gather_from_batch
        get_gradient get_image_dims get_lr get_shape hinge huber iwd l1_loss lambertw matmul maximum mean_squared_error
        normalize@_tensor_normalize ones_like percentile permute pow random_normal_like random_uniform_like reduce_max
        reduce_mean reduce_min reduce_std reduce_sum reshape resize_3d@_resize3d roll save_model set_lr sign
        smooth_l1_loss squeeze tensor_pow tensor_round tensor_sqrt to_shape to_tensor
        transpose update_model watch where zeros_like zscore""",
    ),
    ("backend", "compat._wrappers", "load_model"),
    ("backend", "compat._quirks", "binary_crossentropy categorical_crossentropy sparse_categorical_crossentropy"),
    ("backend", "compat._quirks", "to_type"),
    ("dataset", "compat._quirks", "BatchDataset InterleaveDataset"),
    ("dataset", "datasets", "CSVDataset CombinedDataset DirDataset ExtendDataset GeneratorDataset LabeledDirDataset"),
    ("dataset", "datasets", "NumpyDataset PickleDataset SiameseDirDataset"),
    ("dataset", "", "OpDataset"),
    ("dataset", "datasets._base", "FEDataset=Dataset@dataset"),
    ("dataset.data.breast_cancer", "compat._data", "@ load_data=breast_cancer"),
    ("dataset.data.cifar10", "compat._data", "@ load_data=cifar10"),
    ("dataset.data.mnist", "compat._data", "@ load_data=mnist"),
    ("dataset.data.mscoco", "compat._data", "@ load_data=mscoco"),
    ("dataset.data.skl_digits", "compat._data", "@ load_data=skl_digits"),
    *((f"dataset.data.{name}", f"datasets.{name}", "@ load_data") for name in _STOCK.split()),
    ("layers.pytorch", "architectures.torch", "Cropping2D@cropping_2d HadamardCode@hadamard"),
    (
        "layers.tensorflow",
        "architectures.tensorflow",
        "HadamardCode@hadamard InstanceNormalization@instance_norm ReflectionPadding2D@reflection_padding_2d",
    ),
    ("op.numpyop.multivariate", "ops.numpyop", "ReadMat"),
    ("op.numpyop.univariate", "ops.numpyop", "Calibrate@calibate Hadamard"),
    ("op.tensorop", "ops.tensorop", "UnHadamard"),
    ("trace.adapt", "traces", "PBMCalibrator"),
    ("trace.metric", "traces", "BleuScore CalibrationError"),
    ("op", "ops", "Op"),
    ("op", "compat._utilities", "@op get_inputs_by_op write_outputs_by_op"),
    ("op.numpyop", "ops.numpyop", "@numpyop Batch Delete LambdaOp NumpyOp RemoveIf"),
    ("op.numpyop", "compat._utilities", "forward_numpyop@numpyop"),
    ("op.numpyop.meta", "ops.numpyop", "Fuse OneOf Repeat Sometimes"),
    (
        "op.numpyop.multivariate",
        "ops.numpyop",
        """Affine BBoxSafeRandomCrop@bbox_safe_random_crop CenterCrop Crop CropAndPad CropNonEmptyMaskIfExists
        ElasticTransform Flip GridDistortion HorizontalFlip LongestMaxSize MaskDropout OpticalDistortion PadIfNeeded
        RandomCrop RandomCropFromBorders RandomCropNearBBox@random_crop_near_bbox RandomGridShuffle RandomResizedCrop
        RandomRotate90@random_rotate_90 RandomScale RandomSizedBBoxSafeCrop@random_sized_bbox_safe_crop RandomSizedCrop
        Resize Rotate ShiftScaleRotate SmallestMaxSize Transpose VerticalFlip""",
    ),
    (
        "op.numpyop.univariate",
        "ops.numpyop",
        """AutoContrast@autocontrast Binarize Blur Brightness CLAHE ChannelDropout ChannelShuffle ChannelTranspose
        CoarseDropout Color ColorJitter Contrast Defocus Downscale Equalize ExpandDims FromFloat GaussianBlur
        GaussianNoise HueSaturationValue ISONoise ImageCompression InvertImg MedianBlur Minmax MotionBlur
        MultiplicativeNoise Normalize Onehot Posterize RGBShift RUA RandomBrightnessContrast RandomGamma
        RandomShapes ReadImage Reshape Sharpness ShearX ShearY Solarize ToArray ToFloat ToGray ToSepia Tokenize
        TranslateX TranslateY WordtoId@word_to_id ZoomBlur""",
    ),
    ("op.numpyop.univariate", "ops.numpyop", "RandomFog RandomRain RandomShadow RandomSnow RandomSunFlare"),
    ("op.numpyop.univariate", "ops.numpyop", "FDA HistogramMatching PixelDistributionAdaptation"),
    ("op.numpyop.univariate", "compat._wrappers", "PadSequence"),
    ("op.tensorop", "ops.tensorop", "@tensorop Delete LambdaOp TensorOp"),
    ("op.tensorop", "ops.tensorop", "Argmax Average Gather Normalize Permute Reshape Resize3D@resize3d"),
    ("op.tensorop.augmentation", "ops.tensorop", "CutMixBatch@cutmix_batch MixUpBatch@mixup_batch"),
    ("op.tensorop.gradient", "ops.tensorop", "FGSM GradientOp@gradient Watch"),
    (
        "op.tensorop.loss",
        "ops.tensorop",
        """CrossEntropy DiceLoss FocalLoss Hinge L1_Loss@l1_loss L2Regularizaton@l2_regularization LossOp@loss
        MeanSquaredError SuperLoss""",
    ),
    ("op.tensorop.meta", "ops.tensorop", "Fuse OneOf Repeat Sometimes"),
    ("op.tensorop.model", "ops.tensorop", "ModelOp@model UpdateOp@update"),
    ("schedule", "schedule", "@schedule EpochScheduler RepeatScheduler Scheduler cosine_decay@lr_schedule"),
    ("schedule", "compat._utilities", "get_current_items@schedule"),
    ("search", "search", "GoldenSection GridSearch Search"),
    (
        "search.visualize",
        "search",
        """visualize_cartesian@cartesian visualize_heatmap@heatmap visualize_search@visualize
        visualize_parallel_coordinates@parallel_coordinate_plot""",
    ),
    ("slicer", "slicers", "AxisSlicer MeanUnslicer Slicer"),
    ("slicer", "compat._slicers", "SlidingSlicer forward_slicers@slicer reverse_slicers@slicer"),
    ("summary", "", "Summary"),
    ("summary", "compat._wrappers", "System"),
    ("summary", "traces._tracking", "ValWithError@summary"),
    ("summary.logs", "display", "visualize_logs@log_plot"),
    ("trace", "traces", "@trace PerDSTrace Trace"),
    ("trace.adapt", "traces", "LRScheduler TerminateOnNaN@terminate_on_nan"),
    ("trace.adapt", "compat._quirks", "EarlyStopping ReduceLROnPlateau"),
    ("trace.io", "compat._quirks", "BestModelSaver"),
    ("trace.metric", "compat._quirks", "Accuracy"),
    (
        "trace.io",
        "traces",
        """BatchDisplay CSVLogger GridDisplay ImageSaver ImageViewer ModelSaver RestoreWizard
        TensorBoard@tensorboard TestCase@test_report TestReport Traceability""",
    ),
    ("trace.meta", "compat._decorators", "per_ds@_per_ds"),
    ("trace.metric", "traces", "AUCScore@auc ConfusionMatrix Dice F1Score MCC Precision Recall"),
    ("trace.metric", "traces", "MeanAveragePrecision"),
    ("trace.xai", "traces", "EigenCAM GradCAM InstanceTracker LabelTracker Saliency"),
    ("xai", "debug", "SaliencyNet@saliency"),
    ("types", "ops.numpyop", "@ FilteredData"),
    ("types", "compat._utilities", "@ Array Model Tensor"),
    ("util", "traces", "Data"),
    ("util", "display", "@img_data BatchDisplay GridDisplay ImageDisplay"),
    ("util", "backends", "to_number@util"),
    ("util", "compat._decorators", "traceable@traceability_util"),
    ("util", "compat._utilities", "@base_util to_list to_set"),
    ("util", "compat._utilities", "@util Suppressor cpu_count get_batch_size get_device get_num_devices get_num_gpus"),
    ("util", "compat._utilities", "@wget_util bar_custom callback_progress"),
    ("util.google_download_util", "compat._utilities", "@ download_file_from_google_drive"),
    # Other places that scripts take these from.
    ("op.tensorop.loss.focal_loss", "backends", "@ focal_loss"),
    ("util.util", "compat._utilities", "@ to_list to_set"),
    ("util.data", "ops.numpyop", "@ FilteredData"),
)


def _file_of(package: str, name: str) -> str:
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    return f"_{snake_case}" if package == "backend" else snake_case


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _modules() -> dict[str, dict[str, str]]:
    modules: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for package, source, names in _ROWS:
        entries = names.split()
        row_file = entries.pop(0) if entries[0].startswith("@") else ""
        for entry in entries:
            names, has_file, file = (entry if "@" in entry else entry + row_file).partition("@")
            name, _, own_name = names.partition("=")
            for module in (package, _dotted(package, file if has_file else _file_of(package, name))):
                modules[_dotted(ROOT, module)][name] = f"{_dotted('fepipe', source)}:{own_name or name}"
    for module in list(modules):
        while module := module.rpartition(".")[0]:
            modules.setdefault(module, {})
    return dict(modules)


# For each module, its names, each with where to find it as "module:attribute".
MODULES = _modules()


def members(module: str) -> list[str]:
    """List a module's names and the modules directly inside it."""
    inner = (last for parent, _, last in (path.rpartition(".") for path in MODULES) if parent == module)
    return sorted({*MODULES[module], *inner})
