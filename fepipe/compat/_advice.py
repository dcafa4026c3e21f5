"""Notes for the errors that old scripts meet, most of them where Keras 3 has dropped an idiom of TensorFlow 2.15."""

import re
import sys
import traceback
from types import TracebackType

from fepipe.compat._lacking import nearest

# What the error says, or a line of its traceback, and what to change. The first match holds.
_IDIOMS = (
    (
        r"tensorflow[./\\]python[./\\]keras|or a keras\.Model, but got (Sequential|Functional|Model)\b",
        "tensorflow.python.keras is a stale copy of Keras 2. Import from keras or tensorflow.keras instead.",
    ),
    (
        r"optimizers\.legacy` is not|optimizers' has no attribute 'experimental'",
        "Drop .legacy or .experimental, as in keras.optimizers.Adam(learning_rate=1e-3). Leave TF_USE_LEGACY_KERAS "
        "unset.",
    ),
    (r"not recognized: \{.*'lr'", "Write learning_rate= in place of lr=."),
    (
        r"object has no attribute '(lr|_decayed_lr)'|legacy[/\\]backend\.py.* in set_value",
        "Use fe.backend.get_lr(model) and set_lr(model, lr), or optimizer.learning_rate. A variable has .assign.",
    ),
    (
        r"A KerasTensor cannot be used as input to a TensorFlow function",
        "While a model is being put together, use keras.ops or a layer: tf.concat becomes keras.ops.concatenate, "
        "tf.nn.relu keras.ops.relu. A layer's call and a TensorOp may still use tf.",
    ),
    (r"must end in `\.weights\.h5`", "Name the file NAME.weights.h5, or call fe.backend.save_model."),
    (
        r"Invalid filepath extension for saving|File format not supported: filepath",
        "Keras 3 keeps a model in NAME.keras and weights in NAME.weights.h5. Under TensorFlow 2.15, load a SavedModel "
        "or checkpoint and write its weights as NAME.h5, which still loads.",
    ),
    (
        r"No module named 'tensorflow_addons'",
        "TensorFlow Addons has ended. keras.optimizers has AdamW, Lamb and SGD(weight_decay=), and keras.layers has "
        "SpectralNormalization and GroupNormalization, which with groups=-1 normalises by instance.",
    ),
    (
        r"No module named 'tensorflow_probability'",
        "FastEstimator brought TensorFlow Probability along, and fepipe does not. Install it, or use "
        "keras.random, which has beta, gamma and binomial.",
    ),
    (
        r"No module named '(tf_keras|keras\.engine|keras\.utils\.\w+)'",
        "fepipe runs on Keras 3. Import from its public modules, such as keras, keras.layers and keras.utils.",
    ),
    (
        r"keras[\w.]*' has no attribute 'experimental'|No module named '[\w.]*keras[\w.]*\.experimental'",
        "Drop .experimental and .preprocessing: what was there has moved up, as in keras.layers.Rescaling.",
    ),
    (r"'keras\.backend' has no attribute", "The tensor functions of keras.backend are now in keras.ops."),
    (r"losses' has no attribute 'mean_\w+_error'", "Use keras.losses.MeanSquaredError() and its like."),
    (r"Received: reduction=auto", "Leave reduction out, or give 'sum_over_batch_size'."),
    (r"Cannot convert '\d+' to a shape", "A shape must be a tuple, as in Input(shape=(10,))."),
    (
        r"'tuple' object has no attribute 'as_list'|'(KerasTensor|Variable)' object has no attribute 'get_shape'",
        "The shape of a KerasTensor or a Keras variable is a tuple. Write list(x.shape).",
    ),
    (r"object has no attribute '(in|out)put_shape'", "For a Keras layer, write layer.input.shape or output.shape."),
    (r"object has no attribute 'reset_states'", "Keras 3 calls it reset_state."),
    (
        r"Only input tensors may be passed as positional|multiple values for argument 'training'",
        "Pass training, and any other argument that is not a tensor, by keyword.",
    ),
    (r"missing (a|1) required.* argument: 'training'", "Give it a default, as in call(self, x, training=None)."),
    (r"passed to \w+: \{'batch_input_shape'", "Drop batch_input_shape=, and begin with keras.Input(batch_shape=...)."),
    (r"already been configured to use", "Use a Sequential at one shape, and give its layers' call training=None."),
    (r"(?s)Sequential\.call.*expected shape=.*<KerasTensor", "Begin a shared Sequential with an Input of sizes None."),
    (r"import name 'TF\w+' from 'transformers'", "Transformers 5 has no TensorFlow models. Use PyTorch's or KerasHub."),
    (r"No module named '(torchvision|wget)", "FastEstimator brought this package along. Install it with pip."),
    (r"No module named 'skimage", "FastEstimator brought this package along. Run pip install scikit-image."),
    (r"of type 'Variable', not tf\.Tensor or tf\.Variable", "Give TensorFlow the .value of each Keras variable."),
    (r"'Network' object is not callable", "Call the Network's transform to inspect a batch, and fit to train."),
    (
        r"No module named 'albumentations'",
        "fepipe does not use Albumentations. Take BboxParams and KeypointParams from fepipe.ops.numpyop.",
    ),
)


def _advice_for(error: BaseException) -> str | None:
    if isinstance(error, AttributeError) and error.name:
        for kind in type(error.obj).__mro__:
            if kind.__module__.startswith("fepipe.") and (advice := nearest(kind.__name__, error.name)):
                return f"fepipe has no {kind.__name__}.{error.name}. {advice}"
    places = (f"{f.f_code.co_filename} in {f.f_code.co_name}" for f, _ in traceback.walk_tb(error.__traceback__))
    text = "\n".join([str(error), *places])
    return next((f"fepipe: {advice}" for pattern, advice in _IDIOMS if re.search(pattern, text)), None)


def add_advice(error: BaseException) -> str | None:
    """Add a note on what to change, if the error is a known one and has none yet. Return the new note."""
    note = _advice_for(error)
    if note is None or note in getattr(error, "__notes__", ()):
        return None
    error.add_note(note)
    return note


def show_advice_for_uncaught_errors() -> None:
    show = sys.excepthook

    def advise_and_show(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        add_advice(error)
        show(kind, error, stack)

    def advise_after_cell(result: object) -> None:
        if (error := getattr(result, "error_in_exec", None)) is not None and (note := add_advice(error)):
            print(note, file=sys.stderr)

    sys.excepthook = advise_and_show
    # IPython shows errors by itself.
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()) is not None:
        shell.events.register("post_run_cell", advise_after_cell)
