import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def estimator_of(name, **arguments):
    return runpy.run_path(str(EXAMPLES / name))["get_estimator"](**arguments)


def test_the_text_classifier_learns_and_padding_does_not_change_a_score(backend):
    estimator = estimator_of("text.py", backend=backend, samples=160, epochs=3, batch_size=8)
    history = estimator.fit("text").history["eval"]
    assert history["accuracy"][60] > 0.9
    assert history["auc"][60] > 0.95
    short, padded = (
        np.asarray(estimator.network.transform({"x": np.array([ids]), "y": np.array([0])}, "eval")["logits"])
        for ids in ([2, 5, 7], [2, 5, 7, 0, 0])
    )
    np.testing.assert_allclose(short, padded, rtol=1e-5)


def test_the_regression_learns_from_its_csv_and_leaves_a_log_and_weights(backend, tmp_path):
    estimator = estimator_of("tabular.py", backend=backend, save_dir=tmp_path, samples=200, epochs=4, batch_size=8)
    errors = list(estimator.fit("tabular").history["eval"]["mse"].values())
    assert min(errors) < 0.1
    assert pd.read_csv(tmp_path / "log.csv").query("mode == 'eval'")["mse"].tolist() == pytest.approx(errors)
    assert len(list(tmp_path.glob("regressor_best_mse.*"))) == 1
