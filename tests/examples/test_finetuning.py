"""The two fine-tuning examples, on the real pretrained models, which are downloaded where there is a network."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from kit import state_of
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow

KILLED = """
import os, runpy, signal
from fepipe.traces import Trace

class Kill(Trace):
    def on_batch_end(self, data):
        if self.system.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

estimator = runpy.run_path({example!r})["get_estimator"](**{arguments!r})
estimator.traces.append(Kill(mode="train"))
estimator.fit()
"""


def unbroken_and_resumed(name, folder, **arguments):
    """Return the history of an unbroken run, once a killed one has resumed to the same weights."""
    import huggingface_hub

    example = runpy.run_path(str(EXAMPLES / name))
    try:
        huggingface_hub.hf_hub_download(example["NAME"], "model.safetensors")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{example['NAME']} cannot be downloaded: {error}")
    arguments |= {"max_steps": 8, "eval_every": 2}
    broken = arguments | {"save_dir": str(folder / "broken")}
    script = KILLED.format(example=str(EXAMPLES / name), arguments=broken)
    killed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    (resumed := example["get_estimator"](**broken)).fit()
    assert resumed.system.resumed
    unbroken = example["get_estimator"](save_dir=folder / "unbroken", **arguments)
    history = unbroken.fit("run").history
    np.testing.assert_equal(state_of(resumed.network.models[0]), state_of(unbroken.network.models[0]))
    assert list(history["eval"]["epoch"]) == [2, 4, 6, 8]
    return history["eval"]


def test_lora_lowers_the_perplexity_and_its_checkpoints_are_small(tmp_path):
    lines = [f"Order {number} ships on day {number % 7}" + ", by rail" * (number % 3) for number in range(40)]
    lines[3:3] = ["", None]
    (text := tmp_path / "orders.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))
    found = unbroken_and_resumed("finetune_lora.py", tmp_path, text=str(text), batch_size=2)
    assert found["perplexity"][8] < found["perplexity"][2]
    assert max(path.stat().st_size for path in (tmp_path / "broken").glob("checkpoint-*")) < 3e6


def test_lora_reads_the_same_samples_from_text_and_from_jsonl(tmp_path):
    (tmp_path / "a.txt").write_text("One\nline.\n\n\nTwo.\n")
    (tmp_path / "a.jsonl").write_text('{"text": "One line.", "id": 1}\n{"text": "Two."}\n')
    read_texts = runpy.run_path(str(EXAMPLES / "finetune_lora.py"))["read_texts"]
    for name in ("a.txt", "a.jsonl"):
        samples = read_texts(tmp_path / name)
        assert [samples[place] for place in range(len(samples))] == [{"text": "One line."}, {"text": "Two."}]


def test_the_resnet_tells_stripes_from_checks(tmp_path):
    rng, (rows, columns) = np.random.default_rng(0), np.indices((48, 48))
    for name, pattern in {"stripes": rows // 4, "checks": rows // 8 + columns // 8}.items():
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        for number in range(20):
            pixels = (pattern % 2)[..., None] * rng.integers(120, 256, 3)
            Image.fromarray(pixels.astype("uint8")).save(folder / f"{number}.png")
    found = unbroken_and_resumed("finetune_resnet.py", tmp_path, data_dir=str(folder.parent), batch_size=8, size=48)
    assert max(found["accuracy"].values()) == 1
    assert (tmp_path / "broken" / "resnet_best_accuracy.pt").exists()

    shutil.copytree(tmp_path / "images" / "stripes", tmp_path / "val" / "stripes")
    get_estimator = runpy.run_path(str(EXAMPLES / "finetune_resnet.py"))["get_estimator"]
    estimator = get_estimator(folder.parent, tmp_path / "other", size=48, eval_dir=tmp_path / "val")
    (model,) = estimator.network.models
    assert model.config.id2label == {0: "checks", 1: "stripes"}
    assert estimator.pipeline.get_results("eval")["y"].tolist() == [1] * 20
