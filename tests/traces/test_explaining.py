import random

import cv2
import numpy as np
import pytest
from kit import blobs, classifier, state_of
from PIL import Image
from trace_kit import At, AtEnd, same, scoring, small_model

import fepipe as fe
from fepipe.backends import to_number
from fepipe.datasets import NumpyDataset
from fepipe.debug import SaliencyNet
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops.tensorop import CrossEntropy, Gather, GradientOp, ModelOp, UpdateOp
from fepipe.traces import EigenCAM, GradCAM, ImageSaver, InstanceTracker, LabelTracker, RestoreWizard, Saliency, Trace

IMAGES = np.random.default_rng(0).normal(size=(6, 8, 10, 3)).astype("f")


def small_cnn(backend):
    if backend == "torch":
        import torch
        from torch import nn

        torch.manual_seed(0)
        body = [nn.Conv2d(3, 5, 3, 2, 1), nn.BatchNorm2d(5), nn.Tanh(), nn.Dropout(0.3)]
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(100, 3))
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(5, 3, 2, "same"), layers.BatchNormalization(), layers.Activation("tanh", name="2")]
    return keras.Sequential([keras.Input((8, 10, 3)), *body, layers.Dropout(0.3), layers.Flatten(), layers.Dense(3)])


def laid_out(backend, images):
    return images.transpose(0, 3, 1, 2).copy() if backend == "torch" else images


def by_the_framework(backend, model, images):
    """The scores, and with channels last the gradient by the images, the features, and the gradient by those."""
    if backend == "torch":
        import torch

        x = torch.tensor(laid_out(backend, images), requires_grad=True)
        features = model.eval()[:3](x)
        scores = model[3:](features)
        by_x, by_features = torch.autograd.grad(scores.max(1).values.sum(), [x, features])
        return to_number(scores), *(to_number(each).transpose(0, 2, 3, 1) for each in (by_x, features, by_features))
    import tensorflow as tf

    values = [tf.constant(images)]
    with tf.GradientTape() as tape:
        tape.watch(values[0])
        for layer in model.layers:
            values.append(layer(values[-1]))
        best = tf.reduce_max(values[-1], 1)
    by_x, by_features = tape.gradient(best, [values[0], values[3]])
    return [each.numpy() for each in (values[-1], by_x, values[3], by_features)]


def as_shown(maps):
    large = np.array([cv2.resize(each.clip(0), (10, 8)) for each in maps])
    return large / np.maximum(large.max((1, 2), keepdims=True), 1e-30)


def run(backend, traces, more_ops=()):
    model = fe.build(lambda: small_cnn(backend), "sgd")
    data = NumpyDataset({"x": laid_out(backend, IMAGES), "y": np.arange(6) % 3})
    ops = [ModelOp(model, "x", ("p", "features"), intermediate_layers="2"), *more_ops]
    ops += [CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    pipeline = fe.Pipeline(data, data, batch_size=3, num_process=0, seed=0)
    fe.Estimator(pipeline, fe.Network(ops), 2, traces=traces(model), log_steps=None).fit()
    return model


@pytest.mark.slow
def test_saliency_is_the_frameworks_gradient_and_integrates_to_the_change_in_score(backend):
    model = fe.build(lambda: small_cnn(backend), None)
    scores, gradient, *_ = by_the_framework(backend, model, IMAGES)
    net, batch = SaliencyNet(model, "x", "p"), {"x": laid_out(backend, IMAGES)}
    plain = net.attributions(batch)
    assert list(plain["p"]) == list(scores.argmax(1))
    np.testing.assert_allclose(plain["saliency"], laid_out(backend, gradient), atol=1e-6)
    rise = (scores - by_the_framework(backend, model, IMAGES * 0 - 1)[0])[range(6), scores.argmax(1)]
    integrated = net.attributions(batch, integrating=16, baseline=-1)["saliency"]
    np.testing.assert_allclose(integrated.sum((1, 2, 3)), rise, atol=0.01)
    still = net.attributions(batch, smoothing=2, stdev_spread=0, magnitude=True)["saliency"]
    np.testing.assert_allclose(still, plain["saliency"] ** 2, atol=1e-6)
    smoothed = net.get_smoothed_masks(batch, nsamples=2)["saliency"]
    assert smoothed.shape == (6, 8, 10) and (smoothed.min(), smoothed.max()) == (0, 1)
    alone = net.get_smoothed_masks({"x": batch["x"][4:5]}, nsamples=2)["saliency"]
    np.testing.assert_allclose(alone[0], smoothed[4], atol=1e-4)
    with pytest.raises(DataError, match="batch of images"):
        net.get_masks({"x": np.zeros((2, 5))})


@pytest.mark.slow
def test_the_traces_draw_the_frameworks_maps_and_leave_the_run_as_it_was(backend, tmp_path):
    made = {}

    def traces(model):
        made["saliency"] = Saliency(model, "x", "p", "y", {"a": 0}, samples=4, mode=None, smoothing=1, integrating=2)
        made["gradcam"] = GradCAM("x", model=model, layer="2", n_samples=4, labels="y", preds="p", mode=None)
        made["by_ops"] = GradCAM("x", "grads", activations="features", n_samples=4, outputs="by_ops")
        made["eigencam"] = EigenCAM("x", "features", 2, 4)
        return [*made.values(), ImageSaver("gradcam", tmp_path), AtEnd("saliency")]

    def draws():
        return random.random(), np.random.rand()

    def seeded(*arguments):
        random.seed(0)
        np.random.seed(0)
        return run(backend, *arguments), draws()

    ops = [Gather("p", "best", mode="eval"), GradientOp("best", "grads", "features", mode="eval")]
    (model, after), (twin, after_twin) = seeded(traces, ops), seeded(lambda model: [])
    assert same(state_of(model), state_of(twin)) and after == after_twin
    _, by_x, features, by_features = by_the_framework(backend, model, IMAGES[:4])
    cam = as_shown(np.einsum("bhwc,bc->bhw", features, by_features.mean((1, 2))))
    for name in ("gradcam", "by_ops"):
        np.testing.assert_allclose(made[name].maps["Grad-CAM"], cam, atol=1e-4)
    assert len(made["saliency"].maps) == 4
    for drawn, size in zip(made["saliency"].maps["saliency"], np.abs(by_x).sum(-1), strict=True):
        assert np.corrcoef(drawn.ravel(), size.ravel())[0, 1] > 0.995
    for drawn, sample in zip(made["eigencam"].maps["component 1"], features, strict=True):
        flat = sample.reshape(20, 5) - sample.mean((0, 1))
        first = (flat @ np.linalg.eigh(np.cov(flat.T))[1][:, -1]).reshape(4, 5)
        assert np.abs(as_shown([first, -first]) - drawn).max((1, 2)).min() < 1e-3
    assert np.asarray(Image.open(tmp_path / "gradcam_eval_epoch_2.png")).std() > 30


def test_an_explanation_that_cannot_be_made_is_refused():
    for settings in ({}, {"layer": "2"}, {"activations": "features"}):
        with pytest.raises(ConfigError, match="either model and layer"):
            GradCAM("x", **settings)
    with pytest.raises(ShapeError, match="'flat' must have"):
        scoring([EigenCAM("x", "flat")], {"x": IMAGES, "flat": np.zeros((6, 5))})


def test_labels_get_their_mean_with_its_bounds():
    values, labels = np.random.default_rng(0).normal(size=11), np.array(list("abcabcababa"))
    end = AtEnd("v_by_y")
    tracker = LabelTracker("y", "v", {"first": "a", "third": "c"}, ("std", "range", None), "test")
    scoring([tracker, end], {"y": labels, "v": values[:, None]})
    curves = end.curves()["v_by_y"]
    assert list(curves) == ["first", "third"]
    own = values[labels == "a"]
    expected = [own.mean() + own.std(ddof=1) * np.array([-1, 0, 1]), (own.min(), own.mean(), own.max()), own.mean()]
    for points, value in zip(curves["first"].values(), expected, strict=True):
        np.testing.assert_allclose(points[0], value)


class Losses(Trace):
    def __init__(self):
        super().__init__(("id", "y", "p"), mode="eval")
        self.by_id = {}

    def on_batch_end(self, data):
        for number, label, logits in zip(*(to_number(data[key]) for key in self.inputs), strict=True):
            loss = np.log(np.exp(logits).sum()) - logits[label]
            self.by_id.setdefault(str(number), {})[self.system.global_step] = loss


@pytest.mark.slow
def test_samples_are_followed_through_evaluations_within_an_epoch_and_a_resume(tmp_path):
    def fit(*more):
        both = ("train", "eval")
        trackers = [
            InstanceTracker("id", "ce:samples", 2, 1, [4], mode=both),
            LabelTracker("y", "ce:samples", mode=both),
        ]
        traces = [*trackers, losses := Losses(), end := AtEnd("ce_by_id", "ce_by_y"), *more]
        pipeline = fe.Pipeline(blobs(12), blobs(9, seed=1), batch_size=4, num_process=0, seed=0)
        fe.Estimator(pipeline, classifier(small_model("torch")), 2, traces=traces, log_steps=None, eval_every=2).fit()
        return end.curves(), losses.by_id

    curves, losses = fit(ImageSaver("ce_by_y", tmp_path, None))
    ranked = sorted(losses, key=lambda name: losses[name][6])
    drawn = {
        name: lines[line] for name, lines in curves["ce_by_id"].items() if (line := ("eval", "ce:samples")) in lines
    }
    assert set(drawn) == {ranked[0], *ranked[-2:], "4"}
    for name, points in drawn.items():
        assert points == pytest.approx(losses[name], abs=1e-5) and list(points) == [2, 4, 6]
    assert list(curves["ce_by_y"]["0"]["train", "ce:samples (mean ± std)"]) == [3, 6]
    assert len(list(tmp_path.glob("ce_by_y*.png"))) == 1
    fit(RestoreWizard(tmp_path / "run"), At(5, lambda system: setattr(system, "stop_training", True)))
    assert fit(RestoreWizard(tmp_path / "run"))[0] == curves


def test_a_tracker_refuses_what_is_not_one_value_a_sample():
    with pytest.raises(ShapeError, match="ce:samples"):
        scoring([LabelTracker("y", "v", mode="test")], {"y": np.arange(4), "v": np.zeros((4, 2))})


def test_a_layer_with_no_feature_map_is_refused_before_training():
    model = fe.build(lambda: small_cnn("torch"), "adam")
    data = NumpyDataset({"x": laid_out("torch", IMAGES), "y": np.arange(6) % 3})
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    traces = [GradCAM("x", model=model, layer="5"), At(1, lambda system: pytest.fail("It trained."))]
    with pytest.raises(ShapeError, match="such as the last convolution"):
        fe.Estimator(fe.Pipeline(data, data, batch_size=3, num_process=0), fe.Network(ops), 1, traces=traces).fit()


def test_curves_of_evaluations_are_saved_under_that_mode(tmp_path):
    traces = [LabelTracker("y", "ce:samples"), ImageSaver("ce_by_y", tmp_path)]
    pipeline = fe.Pipeline(blobs(4), blobs(4), batch_size=4, num_process=0)
    fe.Estimator(pipeline, classifier(small_model("torch")), 1, traces=traces, log_steps=None).fit()
    assert [path.name for path in tmp_path.glob("*.png")] == ["ce_by_y_eval_epoch_1.png"]
