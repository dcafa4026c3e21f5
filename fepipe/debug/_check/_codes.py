"""The codes of findings, root causes first, each with the symptoms that it may cause."""

from typing import NamedTuple


class CodeInfo(NamedTuple):
    fix: str
    level: str = "error"
    symptoms: tuple[str, ...] = ()


_STALLS = ("rate-too-low", "cannot-overfit")
_LEARNS_BADLY = ("rate-too-high", "penalty-dominates", *_STALLS)
_BLOCKS = ("dead-units", "vanishing-gradients", "input-ignored", "no-gradient", *_LEARNS_BADLY)
_BLOWS_UP = ("init-scale", "exploding-gradients", "non-finite", *_BLOCKS)
_WRONG_OUTPUT = ("not-probabilities", "output-range", "wrong-loss", *_BLOWS_UP)

CODES = {
    "device-mismatch": CodeInfo(
        "Move the model and its data to one device. Register the model's tensors as parameters or buffers."
    ),
    "broadcast": CodeInfo("Give the prediction and the target the same shape.", symptoms=("wrong-loss", *_BLOWS_UP)),
    "samples-dropped": CodeInfo(
        "Keep the batch axis as it is in every reshape and slice.", symptoms=("wrong-loss", "samples-mixed", *_BLOWS_UP)
    ),
    "labels-not-shifted": CodeInfo(
        "Score each position against the next token: shift the labels by one, once.",
        symptoms=("sees-ahead", "padding-in-loss", "target-leak", "wrong-loss", *_LEARNS_BADLY),
    ),
    "labels-shifted-twice": CodeInfo(
        "Shift the labels once. A Hugging Face model shifts them itself, so give it labels equal to its input.",
        symptoms=("wrong-loss", *_LEARNS_BADLY),
    ),
    "sees-ahead": CodeInfo("Give the attention a causal mask.", symptoms=("target-leak",)),
    "mask-wrong": CodeInfo(
        "Give the model the padding mask. Check whether it expects 1 or 0 for padding.",
        symptoms=("positions-ignored", "input-ignored", "non-finite", *_STALLS),
    ),
    "padding-in-loss": CodeInfo("Give padding the label that the loss ignores, such as -100.", "warning"),
    "positions-ignored": CodeInfo("Add position embeddings, along the sequence's axis.", "warning", _STALLS),
    "softmax-axis": CodeInfo(
        "Take the softmax over the classes. For a single unit, use a sigmoid.",
        symptoms=("loss-mismatch", "double-activation", "samples-mixed", *_WRONG_OUTPUT),
    ),
    "loss-mismatch": CodeInfo(
        "Use binary cross-entropy for one or several yes-or-no labels, categorical for one class of many, and a "
        "squared or absolute error for quantities.",
        symptoms=_WRONG_OUTPUT,
    ),
    "double-activation": CodeInfo(
        "Apply it once: take the last activation off the model, or give the loss probabilities.", symptoms=_BLOWS_UP
    ),
    "not-probabilities": CodeInfo(
        "Tell the loss that it gets logits, or end the model in the activation that it expects.", symptoms=_BLOWS_UP
    ),
    "relu-before-logits": CodeInfo("Take the activation off the last layer.", symptoms=_BLOWS_UP),
    "output-range": CodeInfo(
        "Take the activation off the last layer, or scale the targets into its range.",
        symptoms=("targets-unscaled", *_BLOWS_UP),
    ),
    "wrong-loss": CodeInfo("Check the loss's sign, and the order of its arguments.", symptoms=_LEARNS_BADLY),
    "wrong-gradient": CodeInfo(
        "Correct the backward function; fepipe.debug.check_gradients tests it.",
        symptoms=("exploding-gradients", *_BLOCKS),
    ),
    "data-ruined": CodeInfo(
        "Give the op the range and dtype that it expects. pipeline.inspect() shows each op's result.",
        "warning",
        ("preprocessing-mismatch", "inputs-unscaled", "labels-misaligned", *_BLOCKS),
    ),
    "dataset-changes": CodeInfo(
        "Copy a stored sample before you change it in __getitem__.", "warning", ("preprocessing-mismatch",)
    ),
    "repeated-randomness": CodeInfo(
        "Use np.random in a NumpyOp, or the framework's random functions in a TensorOp, and set no seed there.",
        "warning",
        ("preprocessing-mismatch",),
    ),
    "random-evaluation": CodeInfo(
        "Give the op mode='train'.", "warning", ("train-mode-in-eval", "preprocessing-mismatch")
    ),
    "extreme-values": CodeInfo(
        "Correct or drop these samples. A value such as -9999 often stands for a missing one.",
        "warning",
        ("preprocessing-mismatch", "labels-misaligned", "targets-unscaled", "inputs-unscaled", *_BLOWS_UP),
    ),
    "preprocessing-mismatch": CodeInfo(
        "Scale the data in the same way in every mode. Only augmentation needs mode='train'.",
        "warning",
        ("inputs-unscaled", *_BLOWS_UP),
    ),
    "wrong-layout": CodeInfo(
        "Move axes with a transpose or permute. A reshape keeps the values' order, and scrambles the image.",
        symptoms=("samples-mixed", *_STALLS),
    ),
    "wrong-normalization": CodeInfo(
        "Prepare the inputs as they were for the model's pretraining.", "warning", ("inputs-unscaled", *_BLOWS_UP)
    ),
    "inputs-unscaled": CodeInfo("Standardise it, as with Normalize, Minmax or ToFloat.", "warning", _BLOWS_UP),
    "targets-unscaled": CodeInfo(
        "Standardise the targets for training, and scale the predictions back.",
        "warning",
        ("loss-reduction", *_BLOWS_UP),
    ),
    "data-leak": CodeInfo("Split the data before anything is copied, and remove duplicates."),
    "target-leak": CodeInfo("Take the target, and whatever is made from it, out of the inputs.", "warning"),
    "sorted-by-label": CodeInfo("Shuffle all of the training data.", "warning", ("skewed-classes", *_LEARNS_BADLY)),
    "skewed-classes": CodeInfo(
        "Check the labels. If they are right, balance the batches with BatchDataset, or weight the classes.",
        "warning",
        ("labels-misaligned", *_STALLS),
    ),
    "labels-misaligned": CodeInfo("Shuffle, sort and move samples and their labels together.", symptoms=_STALLS),
    "update-in-eval": CodeInfo("Give the UpdateOp mode='train'."),
    "train-mode-in-eval": CodeInfo(
        "Put the model in eval mode to evaluate, and pass `training` on to functional dropout.",
        symptoms=("samples-mixed",),
    ),
    "eval-mode-in-training": CodeInfo(
        "Call model.train() before training, and again after each evaluation.", symptoms=("batch-norm",)
    ),
    "batch-norm": CodeInfo(
        "Let batch norm follow the model's mode, on batches of several samples.",
        symptoms=("samples-mixed", "constant-init", *_BLOCKS),
    ),
    "samples-mixed": CodeInfo(
        "Keep the batch on axis 0: transpose instead of reshaping, and pass batch_first=True on torch.",
        symptoms=_STALLS,
    ),
    "dropout-too-strong": CodeInfo(
        "The dropout rate is the share that is dropped, not kept. Use 0.1 to 0.5.", "warning", ("init-scale", *_BLOCKS)
    ),
    "gradients-not-cleared": CodeInfo("Call optimizer.zero_grad() after each optimizer.step()."),
    "gradients-discarded": CodeInfo(
        "Call zero_grad() once for each optimizer.step(), right after it.", symptoms=("not-updated",)
    ),
    "clipping-misplaced": CodeInfo("Clip once, after the last backward() and scaler.unscale_(), and before step()."),
    "schedule-misused": CodeInfo(
        "Step the scheduler as often as it was made for: either once an update, or once an epoch. "
        "Under Lightning, set its 'interval' to 'step' or 'epoch'.",
        "warning",
        _STALLS,
    ),
    "optimizer-remade": CodeInfo("Make the optimizer once, before the loop.", "warning"),
    "weights-remade": CodeInfo(
        "Make each layer once, in __init__, and only call it in forward.", symptoms=("not-updated", *_STALLS)
    ),
    "frozen-changed": CodeInfo("Clear its gradient when you freeze it, or take it out of the optimizer."),
    "constant-init": CodeInfo("Initialise the weights at random, as layers do by default.", symptoms=_BLOWS_UP),
    "frozen-head": CodeInfo("Unfreeze the last layer.", symptoms=_STALLS),
    "init-scale": CodeInfo("Use the default initialisation, or He's or Glorot's.", "warning", _BLOWS_UP),
    "dead-units": CodeInfo(
        "Lower the learning rate, start the biases at 0, or use a leaky ReLU or GELU.", "warning", _BLOCKS
    ),
    "exploding-gradients": CodeInfo(
        "Add normalisation, start from smaller weights, or give the UpdateOp a clip_norm.", "warning", _BLOWS_UP
    ),
    "vanishing-gradients": CodeInfo(
        "Use ReLU or GELU for sigmoid and tanh, and add normalisation or residual connections.", "warning", _BLOCKS
    ),
    "input-ignored": CodeInfo("Use the input in the model's forward pass, or stop passing it.", symptoms=_BLOCKS),
    "no-gradient": CodeInfo(
        "Remove the detach, stop_gradient, argmax or NumPy call on the way. If it is intended, freeze these weights.",
        symptoms=_STALLS,
    ),
    "term-ignored": CodeInfo(
        "Compute the term from tensors, with no detach, item(), argmax or NumPy call on the way.", "warning"
    ),
    "not-updated": CodeInfo(
        "Make the optimizer from this same model object, after its last layer is in place.", symptoms=_STALLS
    ),
    "loss-reduction": CodeInfo(
        "Average every term of the loss over the batch, once.", "warning", ("non-finite", *_LEARNS_BADLY)
    ),
    "penalty-dominates": CodeInfo("Lower the penalty's factor, or the weight decay.", "warning", _LEARNS_BADLY),
    "rate-too-high": CodeInfo("Lower the learning rate, or warm it up.", "warning", ("non-finite", *_STALLS)),
    "non-finite": CodeInfo(
        "Use the loss's form for logits, or keep the argument of a log or a division away from 0.", symptoms=_STALLS
    ),
    "rate-too-low": CodeInfo("Raise the learning rate, and check the optimizer's other settings.", "warning", _STALLS),
    "cannot-overfit": CodeInfo("Look for a bottleneck, or a step that loses what tells the samples apart.", "warning"),
    "wrong-metric": CodeInfo("Give the metric the target and the prediction in the form that it expects."),
    "kept-graph": CodeInfo("Keep loss.item() or loss.detach() instead."),
    "eval-with-gradients": CodeInfo("Evaluate under torch.no_grad() or torch.inference_mode().", "warning"),
    "replicas-drifted": CodeInfo("Change weights only through an UpdateOp, or in the same way in every process."),
    "step-failed": CodeInfo("Correct this first: most checks need a step that runs."),
}
