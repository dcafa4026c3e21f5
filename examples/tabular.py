"""Predict a number from the other columns of a CSV file.

fepipe train examples/tabular.py --backend torch --csv_path FILE --target COLUMN

All columns must hold numbers. Without a file, a table of made-up house prices is written to save_dir.
"""

import tempfile
from pathlib import Path

import numpy as np

import fepipe as fe
from fepipe.datasets import CSVDataset
from fepipe.ops.numpyop import LambdaOp
from fepipe.ops.tensorop import MeanSquaredError, ModelOp, UpdateOp
from fepipe.traces import BestModelSaver, CSVLogger, EarlyStopping, ReduceLROnPlateau


def write_houses(path, count, rng):
    area, rooms, age = rng.uniform(30, 200, count), rng.integers(1, 7, count), rng.uniform(0, 100, count)
    price = 3 * area * (1 - age / 250) + 10 * rooms + rng.normal(0, 10, count)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(
        path, np.column_stack([area, rooms, age, price]), "%.1f", ",", header="area,rooms,age,price", comments=""
    )
    return path


def standardise(data, columns, key):
    """Return an op that joins columns into one vector, with mean 0 and variance 1 over `data`."""
    table = np.column_stack([data[column] for column in columns])
    mean, spread = table.mean(0), table.std(0).clip(1e-12)
    return LambdaOp(lambda *values: ((np.array(values) - mean) / spread).astype("float32"), columns, key)


def torch_model(features):
    from torch import nn, optim

    def net():
        return nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 1))

    return fe.build(net, lambda parameters: optim.Adam(parameters, 0.01), model_name="regressor")


def tensorflow_model(features):
    from keras import Input, Sequential, layers, optimizers

    def net():
        return Sequential([Input((features,)), layers.Dense(32, "relu"), layers.Dense(1)])

    return fe.build(net, lambda: optimizers.Adam(0.01), model_name="regressor")


def get_estimator(
    backend="torch", csv_path=None, target="price", save_dir=None, samples=2000, epochs=30, batch_size=32, seed=0
):
    fe.enable_deterministic(seed)
    save_dir = Path(save_dir or tempfile.mkdtemp(prefix="tabular-"))
    print(f"The log and the best weights go to {save_dir}")
    train = CSVDataset(csv_path or write_houses(save_dir / "houses.csv", samples, np.random.default_rng(seed)))
    evaluation = train.split(0.2, seed=seed)
    features = [column for column in train[0] if column != target]
    # The scaling comes from the training rows alone. An "mse" of 1 is no better than guessing their mean.
    ops = [standardise(train, features, "inputs"), standardise(train, [target], "truth")]
    pipeline = fe.Pipeline(train, evaluation, batch_size=batch_size, ops=ops)
    model = {"torch": torch_model, "tensorflow": tensorflow_model}[backend](len(features))
    network = fe.Network(
        [ModelOp(model, "inputs", "guess"), MeanSquaredError(("guess", "truth"), "mse"), UpdateOp(model, "mse")]
    )
    traces = [
        ReduceLROnPlateau(model, patience=2, factor=0.3),
        EarlyStopping("mse", patience=5, restore_best=True),
        BestModelSaver(model, save_dir),
        CSVLogger(save_dir / "log.csv"),
    ]
    return fe.Estimator(pipeline, network, epochs, traces=traces)


if __name__ == "__main__":
    get_estimator().fit()
