"""FastEstimator's import paths, for scripts that must run unchanged.

## The new imports

| FastEstimator | fepipe |
|---|---|
| `op.numpyop` and all below it, `types.FilteredData` | `fepipe.ops.numpyop` |
| `op.tensorop` and all below it | `fepipe.ops.tensorop` |
| `trace` and all below it, `util.Data`, `summary.System` | `fepipe.traces` |
| `dataset`, `dataset.data` | `fepipe.datasets` |
| `backend`, `util.to_number` | `fepipe.backends` |
| `architecture.pytorch`, `layers.pytorch` | `fepipe.architectures.torch` |
| `architecture.tensorflow`, `layers.tensorflow` | `fepipe.architectures.tensorflow` |
| `schedule`, `search`, `slicer` | `fepipe.schedule`, `fepipe.search`, `fepipe.slicers` |
| `dataset.op_dataset.OpDataset`, `xai.SaliencyNet` | `fepipe.OpDataset`, `fepipe.debug.SaliencyNet` |
| the displays of `util`, `summary.logs.visualize_logs` | `fepipe.display` |

## What holds only under the old names

| Under `fastestimator` | Under `fepipe` |
|---|---|
| `get_results` and `with pipeline(mode)` give torch tensors, or without PyTorch TensorFlow's | NumPy arrays |
| checkpoints keep the public attributes of your own Traces and TensorOps | write `state_dict` and `load_state_dict` |
| `@per_ds` logs a Trace's outputs for each named dataset | subclass `PerDSTrace` |
| `system.save_state`, `load_state` and `add_graph` | `RestoreWizard` |
| `BestModelSaver`, `EarlyStopping` and `ReduceLROnPlateau` warn if their mode has no data | an error |
| the same three warn and take "min" where a metric declares no direction | an error |
| `backend.binary_crossentropy` takes targets outside 0 to 1 | an error |
| `Accuracy` takes a one-hot target that is wider than the scores | an error |
| the cross-entropy functions take a TensorFlow lookup table as `class_weights` | a dict |
| `to_type` gives the framework's dtypes | their names |
| in training, a `BatchDataset` replaces the whole batch of a sample removed with replacement | it loses the sample |
| an item of an `InterleaveDataset` is a list | it is the sample |
| `PadSequence` cuts a longer sequence short | pass `truncate=True` |
| TensorFlow's `LeNet` has its softmax in the last dense layer | it is a layer of its own |
| `SlidingSlicer` by default drops a last window that does not fit | pass `pad_mode="drop"` |
| `mscoco` takes crowds for objects | pass `crowds="keep"` |
| `Suppressor`, `get_num_gpus`, the progress bar for wget | `contextlib`, the framework, pooch |
| `download_file_from_google_drive`, which is tested only on a local server | pooch |
| `build` and `load_model` take `name.weights.h5` when there is no `name.h5` | give the file's own name |
| `mnist.load_data(image_key, label_key)`, `cifar10` with `channels_last` | `mnist` takes `root_dir` first |
| `skl_digits`, `breast_cancer` | `digits`, which comes split in two; there is no `breast_cancer` |

The attributes that checkpoints keep are numbers, text, arrays, containers of them, TensorFlow variables, and a Trace's
tensors. `@traceable` can narrow them. Those that a subclass adds to a built-in with a state are not kept.

## Old weights

`build(weights_path=)` and `load_model` read FastEstimator's files, and run no code from them.

| File | Result |
|---|---|
| `.pt` of your own class, or of `LeNet` | It loads. |
| `.pt` of `UNet` | It loads, through `load_state_dict` too, and gives the same answers. Its optimizer's does not. |
| `.pt` of `ResNet9` | An error, since the layers differ. |
| `.h5` from Keras 2 | It loads by the order of the layers. Train a TensorFlow `UNet` again: its upsampling differs. |
"""

from fepipe.compat._importing import install

__all__ = ["install"]
