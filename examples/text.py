"""Tell kind reviews from unkind ones. Each batch is padded only to its own longest text.

fepipe train examples/text.py --backend tensorflow

The reviews are generated: a few words of praise or blame among words that say nothing.
"""

import numpy as np

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.ops.numpyop import Batch, Tokenize, WordtoId
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.schedule import cosine_decay
from fepipe.traces import Accuracy, AUCScore, ClassificationReport, LRScheduler

OPINIONS = {"unkind": ["dull", "awful", "slow", "weak"], "kind": ["great", "moving", "funny", "sharp"]}
FILLER = ["the", "film", "plot", "was", "and", "cast", "a", "very", "quite", "ending", "so", "story"]
PADDING, UNKNOWN, WIDTH = 0, 1, 16


def reviews(count, rng):
    labels, texts = rng.integers(2, size=count), []
    for label in labels:
        words = [*rng.choice(FILLER, rng.integers(2, 20)), *rng.choice(list(OPINIONS.values())[label], 2)]
        texts.append(" ".join(rng.permutation(words)).capitalize())
    return {"text": texts, "y": labels}


def torch_model(words):
    from torch import nn, optim

    def net():
        return nn.Sequential(nn.EmbeddingBag(words, WIDTH, mode="mean", padding_idx=PADDING), nn.Linear(WIDTH, 2))

    return fe.build(net, optim.Adam)


def tensorflow_model(words):
    from keras import Input, Sequential, layers

    def net():
        # The mask keeps the padding out of the mean, so a text's score does not depend on its batch.
        embedding = layers.Embedding(words, WIDTH, mask_zero=True)
        return Sequential([Input((None,), dtype="int64"), embedding, layers.GlobalAveragePooling1D(), layers.Dense(2)])

    return fe.build(net, "adam")


def get_estimator(backend="torch", samples=2000, epochs=3, batch_size=32, seed=0):
    fe.enable_deterministic(seed)
    rng = np.random.default_rng(seed)
    train, evaluation = reviews(samples, rng), reviews(samples // 4, rng)
    known = sorted({word for text in train["text"] for word in text.lower().split()})
    vocabulary = {word: number for number, word in enumerate(known, UNKNOWN + 1)}
    pipeline = fe.Pipeline(
        NumpyDataset(train),
        NumpyDataset(evaluation),
        ops=[
            Tokenize("text", "x", to_lower_case=True),
            WordtoId(vocabulary, "x", "x", unknown_id=UNKNOWN),
            Batch(batch_size, pad_value=PADDING),
        ],
    )
    model = {"torch": torch_model, "tensorflow": tensorflow_model}[backend](max(vocabulary.values()) + 1)
    network = fe.Network(
        [ModelOp(model, "x", "logits"), CrossEntropy(("logits", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    )
    traces = [
        LRScheduler(model, lambda epoch: cosine_decay(epoch, epochs, init_lr=0.1, min_lr=0.01)),
        Accuracy("y", "logits"),
        AUCScore("y", "logits"),
        ClassificationReport("y", "logits", class_names=list(OPINIONS)),
    ]
    return fe.Estimator(pipeline, network, epochs, traces=traces)


if __name__ == "__main__":
    get_estimator().fit()
