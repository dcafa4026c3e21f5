"""What FastEstimator has and fepipe has not, each with the nearest thing."""

from fepipe._core.blame import did_you_mean
from fepipe.compat._names import MODULES, ROOT, members

_GUIDE = "See docs/migrating.md."

# By the module or class that would hold them. A name also stands for the module that is called after it.
_ARCHITECTURES = {
    "AttentionUNet": "The nearest is UNet; any model of your own works too.",
    "WideResidualNetwork wideresnet": "The nearest is ResNet9; any model of your own works too.",
}
_SCHEDULED_ITEMS = {"get_scheduled_items": "Pass its ops or traces to fastestimator.schedule.get_current_items."}
_RUN_HISTORY = "fepipe keeps no database of runs. Keep the Summary that fit returns, or add a CSVLogger."
_LOOP_OWNS_IT = "The loop does that by itself."
_OWN_TRANSFORM = "Its base class wraps Albumentations. Subclass NumpyOp, and call the transform in forward."
_DRAWN_BY_SHOW = {"prepare": "Call show, which draws with Matplotlib."}
LACKING = {
    "": {
        "cli": "Use the fepipe command.",
        "test": "It holds the tools of FastEstimator's own tests. Use numpy.testing.",
    },
    "architecture.pytorch": _ARCHITECTURES,
    "architecture.tensorflow": _ARCHITECTURES,
    "backend": {"l2_regularization": "The nearest is the op L2Regularizaton."},
    "dataset": {
        "dataloader": "A Pipeline runs the ops and makes the batches: loop over pipeline(mode).",
        "InMemoryDataset": "The nearest is NumpyDataset. Any class with __len__ and __getitem__ works too.",
    },
    "dataset.data": {
        "food101 medmnist mendeley pascal_voc shakespeare tiny_imagenet "
        "unnatural_instructions usps": "Fetch the data yourself, and read it with LabeledDirDataset, "
        "CSVDataset or NumpyDataset. A Pipeline also takes a Hugging Face dataset.",
    },
    "network": {"BaseNetwork TFNetwork TorchNetwork": "There is one class, Network, for both frameworks."},
    "op.numpyop.multivariate": {"multivariate": _OWN_TRANSFORM},
    "op.numpyop.univariate": {
        "univariate": _OWN_TRANSFORM,
    },
    "schedule": {
        "ARC": "The nearest are cosine_decay and ReduceLROnPlateau.",
        "get_signature_epochs": "Compare get_current_items across the epochs.",
    },
    "search.visualize": {
        "plot_cartesian plot_heatmap plot_parallel_coordinates": "Call its visualize_ function, which uses Matplotlib."
    },
    "summary": {
        "HistoryReader HistoryRecorder connect delete history update_settings": _RUN_HISTORY,
        "average_summaries": "Pass the list of Summaries to visualize_logs, or average their history yourself.",
    },
    "summary.logs": {
        "log_parse parse_log_dir parse_log_file parse_log_files": "Add a CSVLogger, and read its file.",
        "plot_logs": "The nearest is visualize_logs.",
    },
    "trace": {
        "EvalEssential Logger TestEssential TrainEssential sort_traces": "The Estimator logs, averages the losses "
        "and orders the Traces by itself.",
    },
    "types": {"DataSequence MapDataset": "Annotate with collections.abc.Sequence."},
    "util": {
        "AdjustBox Center ContainerList FEID FeSplitSummary HrefFEID PyContainer Verbatim latex_util trace_model": (
            "It serves the LaTeX reports. The nearest is fepipe.traces.ReportTrace."
        ),
        "ImgData": "The nearest are BatchDisplay and GridDisplay.",
        "Timer": "The nearest is fepipe.debug.Timer.",
        "LogSplicer NonContext": "Use contextlib's redirect_stdout or nullcontext.",
        "detach_tensors move_tensors_to_device": "Use the tensor's own detach and to.",
        "get_shape get_type": "The nearest are to_shape and to_type in fastestimator.backend.",
        "list_files": "The nearest is DirDataset.",
        "pad_batch pad_data": "Use Batch(pad_value=), or numpy.pad.",
        "DefaultKeyDict Flag IfElse check_ds_id check_io_names draw filter_nones get_colors in_notebook is_number "
        "is_valid_file param_to_range parse_modes parse_string_to_python prettify_metric_name strip_prefix "
        "strip_suffix warn": "It is a small helper of FastEstimator's own code. Plain Python does the same.",
    },
    "Estimator": _SCHEDULED_ITEMS,
    "Network": {"run_step": "Call transform to inspect a batch, and Estimator.fit to train."},
    "Pipeline": {**_SCHEDULED_ITEMS, "get_epochs_with_data": "Call get_modes for each epoch."},
    "System": {"reset reset_for_test update_batch_idx update_global_step": _LOOP_OWNS_IT},
    "Trace": {"get_outputs": "Read its outputs."},
    "BatchDisplay": _DRAWN_BY_SHOW,
    "GridDisplay": _DRAWN_BY_SHOW,
    "ImageDisplay": _DRAWN_BY_SHOW,
}


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def nearest(holder: str, name: str) -> str | None:
    rows = LACKING.get(holder, {}).items()
    return next((advice for names, advice in rows if _plain(name) in map(_plain, names.split())), None)


def explain_lack(module: str, name: str) -> str:
    """Say that a module has no such name, and what to use instead."""
    package = module.removeprefix(ROOT).lstrip(".")
    homes = [path for path, names in MODULES.items() if name in names]
    # A module of one class has some of its package's names.
    if advice := nearest(package, name) or (package and nearest(package.rpartition(".")[0], name)):
        return f"fepipe has no {module}.{name}. {advice} {_GUIDE}"
    if homes:
        return f"fepipe has no {module}.{name}. Import it from {min(homes, key=len)}."
    # Of a class and its module, which differ only in case, the later one is suggested.
    alike = sorted(members(module), key=lambda member: member.islower() == name.islower())
    return f"fepipe has no {module}.{name}.{did_you_mean(name, alike)} {_GUIDE}"
