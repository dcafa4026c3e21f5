"""Segment discs, from image files that a CSV file lists."""

import os

import fastestimator as fe
import torch
from fastestimator.dataset.csv_dataset import CSVDataset
from fastestimator.op.numpyop import Delete
from fastestimator.op.numpyop.meta import Sometimes
from fastestimator.op.numpyop.multivariate import HorizontalFlip, RandomCrop
from fastestimator.op.numpyop.univariate import Binarize, ChannelTranspose, Minmax, ReadImage
from fastestimator.op.tensorop import TensorOp
from fastestimator.op.tensorop.loss import CrossEntropy, DiceLoss
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace import Trace
from fastestimator.trace.io import CSVLogger, ImageSaver
from fastestimator.trace.metric import Dice
from fastestimator.types import Tensor
from fastestimator.util import BatchDisplay, Data, GridDisplay
from torch import nn


def small_net():
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1), nn.Sigmoid())


class Total(TensorOp):
    def forward(self, data: list[Tensor], state) -> Tensor:
        return fe.backend.reduce_sum(torch.stack(data))


class Preview(Trace):
    def __init__(self, batch):
        super().__init__(outputs="preview", mode="eval")
        self.batch = batch

    def on_epoch_end(self, data: Data):
        batch = self.system.network.transform(self.batch, mode="infer")
        columns = [BatchDisplay(image=batch[key][:2], title=key) for key in ("x", "y", "pred")]
        data.write_without_log("preview", GridDisplay(columns))


def get_estimator(data_dir, epochs=3, save_dir="."):
    fe.enable_deterministic(0)
    csv = CSVDataset(os.path.join(data_dir, "list.csv"))
    pipeline = fe.Pipeline(
        train_data=csv,
        eval_data=csv.split(0.25, seed=0),
        batch_size=4,
        ops=[
            ReadImage(inputs=("image", "mask"), outputs=("x", "y"), parent_path=csv.parent_path, color_flag="gray"),
            Delete(keys=["image", "mask"]),
            RandomCrop(20, 20, image_in="x", mask_in="y", mode="train"),
            Sometimes(numpy_op=HorizontalFlip(image_in="x", mask_in="y", mode="train")),
            Minmax(inputs="x", outputs="x"),
            Binarize(threshold=128, inputs="y", outputs="y"),
            ChannelTranspose(inputs=("x", "y"), outputs=("x", "y")),
        ],
    )
    sample = pipeline.get_results(mode="eval")
    print("foreground:", sample["y"].float().mean().numpy())
    model = fe.build(model_fn=small_net, optimizer_fn=lambda x: torch.optim.Adam(params=x, lr=0.03))
    network = fe.Network(
        ops=[
            ModelOp(inputs="x", model=model, outputs="pred"),
            CrossEntropy(inputs=("pred", "y"), outputs="ce", form="binary"),
            DiceLoss(inputs=("pred", "y"), outputs="dice_loss"),
            Total(inputs=("ce", "dice_loss"), outputs="loss", mode="!infer"),
            UpdateOp(model=model, loss_name="loss"),
        ]
    )
    traces = [
        Dice(true_key="y", pred_key="pred"),
        fe.schedule.EpochScheduler({epochs: Preview(sample)}),
        fe.schedule.EpochScheduler({epochs: ImageSaver(inputs="preview", save_dir=save_dir)}),
        CSVLogger(os.path.join(save_dir, "log.csv")),
    ]
    return fe.Estimator(network=network, pipeline=pipeline, epochs=epochs, train_steps_per_epoch=25, traces=traces)
