"""Fine-tune a pretrained ResNet-18 on a folder of images, with a subfolder for each class. It needs transformers.

fepipe train examples/finetune_resnet.py --data_dir FOLDER

A fifth of the images is held out for evaluation, unless you name another folder with --eval_dir.
The new head trains alone at first, and then the whole model. If the run is killed, the same command resumes it.
"""

from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

import fepipe as fe
from fepipe.datasets import LabeledDirDataset
from fepipe.ops import numpyop as op
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.schedule import warmup_cosine
from fepipe.traces import (
    Accuracy,
    BestModelSaver,
    ClassificationReport,
    EMATrace,
    FreezeTrace,
    LRScheduler,
    RestoreWizard,
)

NAME = "microsoft/resnet-18"


def get_estimator(data_dir, save_dir="resnet", max_steps=300, eval_every=50, batch_size=32, size=224, eval_dir=None):
    fe.enable_deterministic(0)
    train = LabeledDirDataset(data_dir)
    if eval_dir:
        evaluation = LabeledDirDataset(eval_dir, label_mapping=train.mapping)
    else:
        evaluation = train.split(0.2, stratify="y")
    ops = [
        op.ReadImage("x", "x"),
        op.RandomResizedCrop(size, size, scale=(0.5, 1.0), image_in="x"),
        op.Sometimes(op.HorizontalFlip(image_in="x", mode="train")),
        op.Normalize("x", "x", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        op.ChannelTranspose("x", "x"),
    ]

    def with_new_head():
        names = {number: name for name, number in train.mapping.items()}
        return AutoModelForImageClassification.from_pretrained(
            NAME, id2label=names, label2id=train.mapping, ignore_mismatched_sizes=True
        )

    groups = [
        fe.ParameterGroup("*", exclude="classifier", lr_scale=0.1),
        fe.ParameterGroup(["*.bias", torch.nn.BatchNorm2d], weight_decay=0),
    ]
    model = fe.build(with_new_head, "adamw", model_name="resnet", parameter_groups=groups)
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="logits"),
            CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True, label_smoothing=0.1),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    traces = [
        LRScheduler(model, lambda step: warmup_cosine(step, max_steps, init_lr=3e-3, warmup_steps=max_steps // 10)),
        FreezeTrace(model, "*", exclude="classifier", unfreeze_at=max_steps // 4 + 2),
        EMATrace(model, decay=0.9),
        Accuracy("y", "logits"),
        ClassificationReport("y", "logits", class_names=train.mapping),
        BestModelSaver(model, save_dir, metric="accuracy"),
        RestoreWizard(Path(save_dir, "checkpoints")),
    ]
    pipeline = fe.Pipeline(train, evaluation, batch_size=batch_size, ops=ops)
    return fe.Estimator(pipeline, network, traces=traces, log_steps=10, max_steps=max_steps, eval_every=eval_every)
