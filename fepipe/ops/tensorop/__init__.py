"""Ops for a Network: models, losses and updates. They work on batches of the framework's tensors.

Images, masks and volumes have their channels on axis 1 on torch, and last on TensorFlow and NumPy. Axis 0 is the batch.
"""

from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._basic import Argmax, Average, Delete, Gather, LambdaOp, Normalize, Permute, Reshape, Resize3D
from fepipe.ops.tensorop._gradient import FGSM, GradientOp, Watch
from fepipe.ops.tensorop._hadamard import UnHadamard
from fepipe.ops.tensorop._losses import CrossEntropy, DiceLoss, FocalLoss, Hinge, L1_Loss, LossOp, MeanSquaredError
from fepipe.ops.tensorop._meta import Fuse, OneOf, Repeat, Sometimes
from fepipe.ops.tensorop._mixing import CutMixBatch, MixUpBatch
from fepipe.ops.tensorop._model import ModelOp
from fepipe.ops.tensorop._regularizers import L2Regularization, L2Regularizaton, SuperLoss
from fepipe.ops.tensorop._update import UpdateOp

__all__ = [
    "FGSM",
    "Argmax",
    "Average",
    "CrossEntropy",
    "CutMixBatch",
    "Delete",
    "DiceLoss",
    "FocalLoss",
    "Fuse",
    "Gather",
    "GradientOp",
    "Hinge",
    "L1_Loss",
    "L2Regularization",
    "L2Regularizaton",
    "LambdaOp",
    "LossOp",
    "MeanSquaredError",
    "MixUpBatch",
    "ModelOp",
    "Normalize",
    "OneOf",
    "Permute",
    "Repeat",
    "Reshape",
    "Resize3D",
    "Sometimes",
    "SuperLoss",
    "TensorOp",
    "UnHadamard",
    "UpdateOp",
    "Watch",
]
