"""Ops for a Network. They work on batches of the framework's tensors."""

from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._basic import Delete, LambdaOp
from fepipe.ops.tensorop._losses import CrossEntropy, LossOp, MeanSquaredError
from fepipe.ops.tensorop._model import ModelOp
from fepipe.ops.tensorop._update import UpdateOp

__all__ = ["CrossEntropy", "Delete", "LambdaOp", "LossOp", "MeanSquaredError", "ModelOp", "TensorOp", "UpdateOp"]
