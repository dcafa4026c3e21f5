"""Run the cells of FastEstimator's tutorials, unedited: one line for each notebook and failure, and a total.

    python benchmarks/tutorials.py FOLDER [--only REGEX]    (FOLDER: tutorial/ of FastEstimator 1.7's repository)

Each notebook of beginner/ and advanced/ runs in a forked process, in an empty folder, and goes on after a cell fails.
Downloads are replaced by made-up data and random weights, and a look-up of any host is refused. Every Estimator is held
to 4 epochs, of 4 steps unless the notebook gives their number, by which it may then look a figure up. A cell counts if
it raises nothing; what it prints is not compared. Some cells import scikit-image, Albumentations or torchvision.
"""

import argparse
import functools
import importlib
import inspect
import json
import linecache
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
import types
from pathlib import Path

os.environ.update(MPLBACKEND="Agg", TF_CPP_MIN_LOG_LEVEL="3")

import cv2
import numpy as np

import fepipe
from fepipe.datasets import CSVDataset, NumpyDataset

MOST = 4
RANDOM = np.random.default_rng(0)


def labelled(shape, classes):
    return RANDOM.integers(0, 256, (2000, *shape), np.uint8), (np.arange(2000) % classes).astype(np.uint8)


def images(shape, classes, image_key="x", label_key="y"):
    return [NumpyDataset(dict(zip((image_key, label_key), labelled(shape, classes), strict=True))) for _ in range(2)]


def montgomery():
    cv2.imwrite("chest.png", RANDOM.integers(0, 256, (128, 128), np.uint8))
    for name, left in (("left", 20), ("right", 70)):
        cv2.imwrite(f"{name}.png", cv2.rectangle(np.zeros((128, 128), np.uint8), (left, 30, 35, 70), 255, -1))
    Path("chests.csv").write_text("image,mask_left,mask_right\n" + "chest.png,left.png,right.png\n" * 10)
    return CSVDataset("chests.csv")


def em_3d(tile=True):
    shape = (1, 256, 256, 2) if tile else (1, 392, 392, 2)
    label = np.eye(7, dtype=np.float32)[RANDOM.integers(0, 7, shape)][..., 1:]
    return [NumpyDataset({"image": RANDOM.integers(0, 2**16, shape, np.uint16), "label": label}) for _ in range(2)]


LOADERS = {
    "mnist": functools.partial(images, (28, 28), 10),
    "cifair10": functools.partial(images, (32, 32, 3), 10),
    "cifair100": functools.partial(images, (32, 32, 3), 100),
    "svhn_cropped": functools.partial(images, (32, 32, 3), 10),
    "montgomery": montgomery,
    "em_3d": em_3d,
}


def refuse_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        raise OSError(f"The cell asked for {arguments[0]}, and nothing is to be downloaded.")


def replace_downloads():
    import tensorflow as tf

    for name, load in LOADERS.items():
        importlib.import_module(f"fastestimator.dataset.data.{name}").load_data = load
    tf.keras.datasets.mnist.load_data = lambda: (labelled((28, 28), 10), labelled((28, 28), 10))
    resnet = tf.keras.applications.ResNet50
    tf.keras.applications.ResNet50 = lambda weights: resnet(weights=None)
    sys.addaudithook(refuse_hosts)


def shorten_runs():
    create = fepipe.Estimator.__init__

    def create_short(*args, **kwargs):
        given = inspect.signature(create).bind(*args, **kwargs).arguments
        given["epochs"] = min(given["epochs"], MOST)
        for name in ("train_steps_per_epoch", "eval_steps_per_epoch"):
            given[name] = given.get(name) or MOST
        create(**given)

    fepipe.Estimator.__init__ = create_short


def give_up(*_):
    raise TimeoutError("The cell was still running at the time limit.")


def run_cells(cells, log, seconds, results):
    """Send None for each cell that runs, and its error for any other."""
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1), os.dup2(output, 2)
    os.chdir(tempfile.mkdtemp(dir=log.parent))
    tempfile.tempdir = os.getcwd()
    replace_downloads()
    shorten_runs()
    signal.signal(signal.SIGALRM, give_up)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    for number, source in enumerate(cells, 1):
        name = f"<cell {number}>"
        print(name, flush=True)
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        signal.alarm(seconds)
        try:
            exec(compile(source, name, "exec"), vars(main))
            results.put(None)
        except Exception as error:
            traceback.print_exc()
            results.put(f"{type(error).__name__}: {error}".splitlines()[0][:200])
        signal.alarm(0)


def errors_of(notebook, logs, seconds):
    cells = [
        "".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"
    ]
    cells = [source for source in cells if source.strip()]
    forking = multiprocessing.get_context("fork")
    results = forking.SimpleQueue()
    log = logs / f"{notebook.parent.name}_{notebook.stem}.log"
    process = forking.Process(target=run_cells, args=(cells, log, seconds, results))
    process.start()
    process.join()
    return ["The process had ended." if results.empty() else results.get() for _ in cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder that holds beginner/ and advanced/")
    parser.add_argument("--only", default="", help="a regular expression for names such as advanced/t01_dataset")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for each cell")
    parser.add_argument("--logs", type=Path, help="a folder for the logs and saved models")
    options = parser.parse_args()
    found = (path for part in ("beginner", "advanced") for path in sorted((options.folder / part).glob("*.ipynb")))
    notebooks = {name: path for path in found if re.search(options.only, name := f"{path.parent.name}/{path.stem}")}
    if not notebooks:
        parser.error(f"There are no such notebooks in {options.folder}.")
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="tutorials-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    fepipe.compat.install()
    for slow in ("torch._dynamo", "tensorflow", "keras"):
        importlib.import_module(slow)  # Once, for all the forks.
    every = []
    for name, notebook in notebooks.items():
        every += (errors := errors_of(notebook, logs, options.timeout))
        failures = "".join(f"\n    cell {number}: {error}" for number, error in enumerate(errors, 1) if error)
        print(f"{name:52} {errors.count(None)}/{len(errors)}{failures}", flush=True)
    print(f"{every.count(None)} of {len(every)} cells run (logs: {logs})")


if __name__ == "__main__":
    main()
