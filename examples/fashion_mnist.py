"""LeNet on Fashion-MNIST. Only the model's import depends on the backend.

fepipe train examples/fashion_mnist.py --backend tensorflow --data_dir FOLDER_OF_IDX_FILES

Without a folder, the data is downloaded.
"""

import importlib

import fepipe as fe
from fepipe.datasets import fashion_mnist
from fepipe.ops.numpyop import ToFloat
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.traces import Accuracy


def get_estimator(backend="torch", data_dir=None, epochs=2, batch_size=32, seed=0):
    fe.enable_deterministic(seed)
    train, evaluation = fashion_mnist.load_data(data_dir)
    pipeline = fe.Pipeline(train, evaluation, batch_size=batch_size, ops=[ToFloat("x", "x")])

    architectures = importlib.import_module(f"fepipe.architectures.{backend}")
    model = fe.build(model_fn=architectures.LeNet, optimizer_fn="adam")
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    return fe.Estimator(pipeline, network, epochs, traces=[Accuracy("y", "y_pred")], log_steps=500)


if __name__ == "__main__":
    get_estimator().fit()
