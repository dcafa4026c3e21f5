"""Perplexity, from a loss."""

import math
from collections.abc import Mapping

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.keys import Names, title
from fepipe._core.values import Keys
from fepipe._estimator._monitor import batch_weight
from fepipe._estimator._system import System
from fepipe.backends import to_number
from fepipe.errors import ConfigError, ShapeError
from fepipe.traces._metric import Tally, Tallying, alongside, losses_of


class Perplexity(Tallying):
    """The exponential of the mean cross-entropy over all tokens of an epoch. The logits stay on their device.

    A loss with label smoothing or class weights raises an error, since its exponential would not be a perplexity.

    Args:
        loss_key: the batch's mean cross-entropy, as CrossEntropy or a Hugging Face model gives it. A batch weighs as
            many tokens as the op has put into `state["loss_weights"]`, and otherwise as its samples.
    """

    def __init__(
        self,
        loss_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "perplexity",
        per_ds: bool = True,
    ) -> None:
        if not isinstance(loss_key, str):
            raise ConfigError(f"Perplexity takes the one key of a loss, but was given {loss_key!r}.")
        super().__init__(loss_key, mode, ds_id, output_name, per_ds, "min")
        self.loss_key = loss_key
        self._checked_for: System | None = None

    def _settle(self, system: System) -> None:
        if system is self._checked_for:
            return
        for op in alongside(self, [op for op in losses_of(system) if self.loss_key in op.outputs]):
            for name in ("label_smoothing", "class_weights"):
                if getattr(op, name, None):
                    raise ConfigError(
                        f"{title(op)} has {name}, so the exponential of {self.loss_key!r} is not a perplexity. Give "
                        "Perplexity the output of a second CrossEntropy, which has none."
                    )
        self._checked_for = system

    def _loss(self, values: Mapping[str, object]) -> float:
        loss = to_number(values[self.loss_key])
        if loss.ndim or loss.dtype.kind != "f":
            raise ShapeError(
                f"Perplexity needs the batch's mean loss, but {self.loss_key!r} is {loss.dtype} of shape {loss.shape}."
            )
        return float(loss)

    def _try_batch(self, system: System, values: Mapping[str, object]) -> None:
        self._settle(system)
        self._loss(values)

    def _tally_of(self, values: Mapping[str, object]) -> Tally:
        tokens = batch_weight(self.system, self.loss_key)
        return {"loss": self._loss(values) * tokens if tokens else 0.0, "tokens": tokens}

    def _review(self, tally: Tally) -> None:
        if not tally["tokens"]:
            warn(f"{title(self)} is NaN: {self.loss_key!r} has scored no token.")

    def _results(self, tally: Tally) -> Keys:
        with np.errstate(over="ignore"):
            return {self.output_name: float(np.exp(tally["loss"] / tally["tokens"])) if tally["tokens"] else math.nan}
