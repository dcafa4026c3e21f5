import runpy
from pathlib import Path

import numpy as np
import pytest

from fepipe.datasets import digits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seed_is_put_back")]
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def seed_is_put_back(monkeypatch):
    monkeypatch.setattr("fepipe._core.seeds._deterministic_seed", None)


def test_the_gan_learns_what_digits_look_like(backend):
    gan = runpy.run_path(str(EXAMPLES / "gan.py"))
    real = np.mean([sample["x"] for sample in digits.load_data()[1]], 0)
    estimator = gan["get_estimator"](backend, epochs=30)
    before = gan["draw_digits"](estimator.network, 200)
    estimator.fit()
    after = gan["draw_digits"](estimator.network, 200)
    assert np.abs(after.mean(0) - real).mean() < 0.5 * np.abs(before.mean(0) - real).mean()
    assert after.std(0).mean() > 1


def test_adversarial_training_withstands_the_attack_better(backend):
    def scores(adversarial):
        estimator = runpy.run_path(str(EXAMPLES / "fgsm.py"))["get_estimator"](backend, 6, adversarial=adversarial)
        history = estimator.fit("run").history["eval"]
        return [list(history[key].values())[-1] for key in ("accuracy", "attacked_accuracy")]

    (clean, attacked), (hardened_clean, hardened) = scores(False), scores(True)
    assert min(clean, hardened_clean) > 0.9
    assert attacked < clean - 0.15
    assert hardened > attacked + 0.05
