"""BLEU, as sacreBLEU computes it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.extras import require_extra
from fepipe._core.keys import Names
from fepipe._core.labels import checked_ignore_label
from fepipe._core.values import Keys
from fepipe._estimator._data import Data
from fepipe.backends import to_number
from fepipe.errors import DataError, ShapeError
from fepipe.traces._metric import Metric, Tally


class BleuScore(Metric):
    """BLEU for translations: sacreBLEU's corpus score over an epoch, divided by 100. It needs the extra `bleu`.

    Target and prediction are both text, or both tokens: numbers (batch, length), or scores (batch, length, words).
    A text's target may be several references. Scores of the target's length are left out where the target is padding.

    Args:
        pad_label: a token that is left out, as is the `ignore_label` of the prediction's loss.
        end_label: a token at which a sentence ends.
        tokenize: how sacreBLEU splits text, such as "13a", "intl", "zh" or "char".
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "bleu_score",
        n_gram: int = 4,
        per_ds: bool = True,
        *,
        pad_label: int | None = 0,
        end_label: int | None = None,
        tokenize: str = "13a",
        class_axis: int | None = None,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, class_axis=class_axis)
        require_extra("sacrebleu", "bleu", "BleuScore")
        from sacrebleu import BLEU

        self.n_gram = checks.whole_number("n_gram", n_gram)
        self.pad_label, self.end_label = checked_ignore_label(pad_label), checked_ignore_label(end_label)
        # The others download a model.
        self.tokenize = checks.one_of(
            "tokenize", tokenize, ("13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab")
        )
        self._scorers: dict[str, Any] = {
            x: BLEU(tokenize=x, max_ngram_order=n_gram, effective_order=True) for x in (tokenize, "none")
        }

    def _tally_of(self, values: Mapping[str, object]) -> Tally:
        truth, pred = (_rows(values[key]) for key in (self.true_key, self.pred_key))
        if len(truth) != len(pred) or _is_text(truth) != _is_text(pred):
            raise DataError(f"{self.true_key!r} and {self.pred_key!r} must both be text or both tokens, a row each.")
        if _is_text(pred):
            if any(row.size != 1 for row in pred):
                raise DataError(f"{self.pred_key!r} must hold one text for each sample. Join its words with spaces.")
            scorer, pairs = self.tokenize, [(_texts(x)[0], _texts(y)) for x, y in zip(pred, truth, strict=True)]
        else:
            scorer, pairs = "none", list(map(self._as_text, pred, truth))
        scores = [self._scorers[scorer].sentence_score(*pair) for pair in pairs]
        self._by_sample = np.array([score.score / 100 for score in scores])
        return {x: np.sum([getattr(s, x) for s in scores], 0) for x in ("counts", "totals", "sys_len", "ref_len")}

    def _as_text(self, pred: np.ndarray, truth: np.ndarray) -> tuple[str, list[str]]:
        axis, unscored = 0 if self._stated_axis == 1 else -1, [self.pad_label, self._ignored]
        truth = truth.argmax(axis) if truth.ndim == 2 else truth
        if pred.ndim == 2 and truth.ndim == 1:
            if self._stated_axis is None and pred.shape[1] == len(truth) != len(pred):
                raise ShapeError(f"Either axis of a sentence's scores {pred.shape} may be the words. Pass class_axis.")
            pred = pred.argmax(axis)
            # What a model gives at the padding would make the score depend on the batch's longest sentence.
            pred = pred[[token not in unscored for token in truth.tolist()]] if len(pred) == len(truth) else pred
        texts = []
        for key, row in ((self.pred_key, pred), (self.true_key, truth)):
            if row.ndim != 1 or (row % 1).any():
                raise DataError(f"{key!r} must hold whole numbers (batch, length), or scores (batch, length, words).")
            tokens = [*map(int, row), self.end_label]
            texts.append(" ".join(str(x) for x in tokens[: tokens.index(self.end_label)] if x not in unscored))
        return texts[0], texts[1:]

    def on_batch_end(self, data: Data) -> None:
        self._by_sample = np.full(self.system.batch_size, math.nan)  # It stays so for a step that was dropped.
        super().on_batch_end(data)
        data.write_per_instance_log(self.output_name, self._by_sample)

    def _results(self, tally: Tally) -> Keys:
        counts = (np.asarray(tally[name]).tolist() for name in ("counts", "totals", "sys_len", "ref_len"))
        result = self._scorers["none"].compute_bleu(*counts, smooth_method="exp", max_ngram_order=self.n_gram)
        return {self.output_name: result.score / 100}


def _rows(batch: Any) -> list[np.ndarray]:
    return [np.asarray(row) for row in (batch if isinstance(batch, list | tuple) else np.atleast_1d(to_number(batch)))]


def _is_text(rows: list[np.ndarray]) -> bool:
    return np.asarray(rows[0]).dtype.kind in "OSUT"


def _texts(row: np.ndarray) -> list[str]:
    """TensorFlow keeps text as bytes."""
    return [text.decode() if isinstance(text, bytes) else text for text in np.ravel(row).tolist()]
