"""Traces that draw what a model looks at. ImageSaver and ImageViewer take the pictures."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import Names
from fepipe._core.values import Keys
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace
from fepipe.backends import to_number
from fepipe.backends._protocol import Model
from fepipe.debug._saliency import GRADIENT, SaliencyNet, ScoreGradients, channels_last, floats
from fepipe.display import BatchDisplay, GridDisplay
from fepipe.display._contents import to_unit_range
from fepipe.errors import ConfigError, ShapeError


class _Explainer(Trace):
    """Draws a row for each of an epoch's first samples, with the weights that scored them.

    Attributes:
        maps: by title, the heat maps of the latest picture, each as (height, width) from 0 to 1.
    """

    rank_zero_only = needs_whole_models = True

    def __init__(
        self,
        inputs: list[str | None],
        label_keys: list[str | None],
        label_mapping: Mapping[str, Any] | None,
        count: int | None,
        outputs: Names,
        mode: Names,
        ds_id: Names,
    ) -> None:
        super().__init__(list(dict.fromkeys(filter(None, [*inputs, *label_keys]))), outputs, mode, ds_id)
        self._label_keys = list(filter(None, label_keys))
        self._names = {value: name for name, value in (label_mapping or {}).items()}
        self._count = None if count is None else checks.whole_number("The number of samples", count)
        self._rows: dict[str, list[Keys]] = {}
        self.maps: dict[str, list[np.ndarray]] = {}

    def _explain(self, batch: Keys) -> tuple[Keys, Keys]:
        """Return further columns of labels, and the heat maps of any size, both by title."""
        raise NotImplementedError

    def _settle(self, system: System) -> None:
        backend = system.network.backend
        self._channel_axis = -1 if backend is None else backend.tensors.channel_axis

    def _features(self, key: str, value: object) -> np.ndarray:
        if (array := to_number(value)).ndim != 4:
            found = f"has the shape {array.shape}" if array.dtype.kind != "O" else "is not one tensor"
            raise ShapeError(
                f"{key!r} must have a batch axis, channels, a height and a width, but {found}. Choose a layer that "
                "gives a feature map, such as the last convolution."
            )
        return np.moveaxis(array.astype(np.float64), self._channel_axis, -1)

    def _text(self, label: object) -> object:
        values = to_number(label)
        value = int(values.argmax()) if values.size > 1 else values.item()
        return self._names.get(value, value)

    def on_warm_up(self, system: System, values: Mapping[str, Any]) -> None:
        self._settle(system)
        if values.keys() >= set(self.inputs):
            self._try({key: values[key][:1] for key in self.inputs})

    def _try(self, batch: Keys) -> None:
        """Raise if this batch cannot be explained."""
        self._explain(batch)

    def on_epoch_begin(self, data: Data) -> None:
        self._rows[self.system.mode] = []

    def on_batch_end(self, data: Data) -> None:
        rows = self._rows.setdefault(self.system.mode, [])
        if self._count is None or len(rows) < self._count:
            self._add({key: data[key][: self._count and self._count - len(rows)] for key in self.inputs})

    def _add(self, batch: Keys) -> None:
        import cv2

        self._settle(self.system)
        key = self.inputs[0]
        floats(key, batch[key])
        images = channels_last(to_number(batch[key]), self._channel_axis)
        labels, maps = self._explain(batch)
        labels = {name: batch[name] for name in self._label_keys} | labels
        for row, image in enumerate(images):
            heat = {name: cv2.resize(each[row].astype(np.float64), image.shape[1::-1]) for name, each in maps.items()}
            self._rows[self.system.mode].append(
                {
                    "texts": {name: self._text(each[row]) for name, each in labels.items()},
                    "image": image.copy() if image.shape[2] == 3 else image.mean(2),
                    "maps": {name: each / (each.max() or 1) for name, each in heat.items()},
                }
            )

    def on_epoch_end(self, data: Data) -> None:
        if not (rows := self._rows.pop(self.system.mode, None)):
            return
        images = [row["image"] for row in rows]
        titles = dict.fromkeys(itertools.chain.from_iterable(row["maps"] for row in rows))
        self.maps = {name: [row["maps"].get(name, np.zeros(row["image"].shape[:2])) for row in rows] for name in titles}
        texts = ["\n".join(f"{name}: {_short(text)}" for name, text in row["texts"].items()) for row in rows]
        columns = [BatchDisplay(images, texts, title=self.inputs[0])]
        # An image's own colours would pass for heat.
        greys = [to_unit_range(np.atleast_3d(image).mean(2)) / 2 for image in images]
        for name, maps in self.maps.items():
            notes = ["" if each.any() else "nothing above 0" for each in maps]
            columns.append(BatchDisplay(greys, notes, maps, title=name))
        data.write_without_log(self.outputs[0], GridDisplay(columns))


def _short(value: object) -> object:
    return f"{value:.3g}" if isinstance(value, float) else value


class Saliency(_Explainer):
    """Draw the pixels on which the predicted class rests: the gradient of its score, plain, smoothed and integrated.

    The picture has a row for each of an epoch's first samples. It is written under `outputs`, for ImageSaver or
    ImageViewer, and `maps` holds the heat maps as arrays. The model must give scores of shape (batch, classes). It runs
    as in evaluation, and is left as it was. By default a picture takes about 730 passes, so lower `smoothing` and
    `integrating`, or schedule the Trace. `fepipe.debug.SaliencyNet` describes the first three arguments, and gives the
    same maps outside a run.

    ```python
    from torch import nn

    import fepipe as fe
    from fepipe.datasets import digits
    from fepipe.ops.numpyop import ExpandDims, Minmax
    from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
    from fepipe.traces import GradCAM, ImageSaver, Saliency

    layers = nn.Conv2d(1, 128, 5, padding=2), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    model = fe.build(lambda: nn.Sequential(*layers), "adam")
    pipeline = fe.Pipeline(*digits.load_data(), batch_size=32, ops=[Minmax("x", "x"), ExpandDims("x", "x", axis=0)])
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    traces = [
        Saliency(model, "x", "p", class_key="y", samples=3, smoothing=10, integrating=(20, 0)),
        GradCAM("x", model=model, layer="1", labels="y", preds="p", n_samples=3),
        ImageSaver(("saliency", "gradcam"), "pictures"),
    ]
    fe.Estimator(pipeline, fe.Network(ops), epochs=1, traces=traces).fit()
    ```

    Args:
        class_key: the true labels, to show.
        label_mapping: {name: label}.
        samples: how many to draw, or a batch to draw in place of the data. The default is the first batch.
        smoothing: the noisy copies for SmoothGrad, or 0 for no such column.
        integrating: the steps for integrated gradients, or 0. A pair also gives the noisy copies of their smoothed
            form, each of which takes as many passes again.
    """

    def __init__(
        self,
        model: Model,
        model_inputs: Names,
        model_outputs: Names,
        class_key: str | None = None,
        label_mapping: Mapping[str, Any] | None = None,
        outputs: Names = "saliency",
        samples: int | Mapping[str, Any] | None = None,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        smoothing: int = 25,
        integrating: int | tuple[int, int] = (100, 6),
    ) -> None:
        self.salnet = SaliencyNet(model, model_inputs, model_outputs, outputs)
        self.samples = samples
        count = None if isinstance(samples, Mapping) else samples
        super().__init__([*self.salnet.model_inputs], [class_key], label_mapping, count, outputs, mode, ds_id)
        if isinstance(samples, Mapping) and not samples.keys() >= set(self.inputs):
            raise ConfigError(f"samples needs the keys {list(self.inputs)}, but has {list(samples)}.")
        self.smoothing = checks.whole_number("smoothing", smoothing, 0)
        pair = checks.pair("integrating", integrating) if np.iterable(integrating) else (integrating, smoothing)
        self.integrating = tuple(checks.whole_number("integrating", count, 0) for count in pair)

    def on_batch_end(self, data: Data) -> None:
        if self._count is not None:
            super().on_batch_end(data)
        elif not self._rows.setdefault(self.system.mode, []):
            source = self.samples if isinstance(self.samples, Mapping) else data
            self._add({key: source[key] for key in self.inputs})

    def _try(self, batch: Keys) -> None:
        self.salnet.get_masks(batch)

    def _explain(self, batch: Keys) -> tuple[Keys, Keys]:
        net, (steps, copies) = self.salnet, self.integrating
        kinds = {"": net.get_masks(batch)}
        if self.smoothing:
            kinds["smoothed "] = net.get_smoothed_masks(batch, nsamples=self.smoothing)
        if steps:
            kinds["integrated "] = net.get_integrated_masks(batch, steps)
        if steps and copies:
            kinds["smoothed integrated "] = net.get_smoothed_masks(batch, nsamples=copies, nintegration=steps)
        maps = {kind + name: found[name] for name in net.outputs for kind, found in kinds.items()}
        return {name: classes for name, classes in kinds[""].items() if name not in net.outputs}, maps


class GradCAM(_Explainer):
    """Draw the regions of an image that raise the predicted class's score (Grad-CAM). Saliency has an example.

    The map is a layer's channels, each weighted by its mean gradient, summed, and cut off below 0. Give `model` and
    `layer` to explain the predicted class, which takes one pass. To explain anything else, such as a detector's box,
    take the gradient with GradientOp and give `grads` and `activations`. With `grads` alone it draws their mean over
    the channels.

    Args:
        images: the key of the images, which are also what `model` takes.
        n_components: has no effect.
        n_samples: how many to draw, or None for all.
        labels: the key of the true labels, and `preds` of the predictions, to show.
        label_mapping: {name: label}.
        layer: the name or number of a layer that gives a feature map, usually the last such.
    """

    def __init__(
        self,
        images: str,
        grads: str | None = None,
        n_components: int = 3,
        n_samples: int | None = 5,
        labels: str | None = None,
        preds: str | None = None,
        label_mapping: Mapping[str, Any] | None = None,
        outputs: str = "gradcam",
        mode: Names = "!train",
        ds_id: Names = None,
        *,
        activations: str | None = None,
        model: Model | None = None,
        layer: str | int | None = None,
    ) -> None:
        super().__init__([images, grads, activations], [labels, preds], label_mapping, n_samples, outputs, mode, ds_id)
        if not (model is None) == (layer is None) == (grads is not None) or (activations and not grads):
            raise ConfigError("GradCAM needs either model and layer, or the keys grads and activations.")
        self._gradients = None if model is None else ScoreGradients(model, images, "scores", "scores", layer)
        self._keys = (activations, grads) if self._gradients is None else (self._gradients.source, GRADIENT)

    def _explain(self, batch: Keys) -> tuple[Keys, Keys]:
        values = batch if self._gradients is None else self._gradients(batch)
        *features, gradients = (self._features(key, values[key]) for key in self._keys if key)
        if not features:
            return {}, {"mean gradient": gradients.mean(-1).clip(0)}
        return {}, {"Grad-CAM": (gradients.mean((1, 2), keepdims=True) * features[0]).sum(-1).clip(0)}


class EigenCAM(_Explainer):
    """Draw the principal components of a layer's output, which need no gradient. Other arguments are as in GradCAM.

    Args:
        activations: a key from `ModelOp(intermediate_layers=)`.
        n_components: how many, or a share below 1 of the variance that they must explain.
        downsize: has no effect, since the cost hardly grows with a map's size.
    """

    def __init__(
        self,
        images: str,
        activations: str,
        n_components: float = 3,
        n_samples: int | None = 5,
        downsize: int | None = None,
        labels: str | None = None,
        preds: str | None = None,
        label_mapping: Mapping[str, Any] | None = None,
        outputs: str = "eigencam",
        mode: Names = "!train",
        ds_id: Names = None,
    ) -> None:
        super().__init__([images, activations], [labels, preds], label_mapping, n_samples, outputs, mode, ds_id)
        self._key = activations
        is_share = 0 < checks.number("n_components", n_components) < 1
        self.n_components = n_components if is_share else checks.whole_number("n_components", n_components)

    def _explain(self, batch: Keys) -> tuple[Keys, Keys]:
        features = self._features(self._key, batch[self._key])
        flat = features.reshape(len(features), -1, features.shape[3])
        flat = flat - flat.mean(1, keepdims=True)
        places, sizes, _ = np.linalg.svd(np.nan_to_num(flat, posinf=0, neginf=0), full_matrices=False)
        # A component's sign is arbitrary, so it is turned to be high where the layer is active.
        places *= np.where((places * flat.sum(2, keepdims=True)).sum(1, keepdims=True) < 0, -1, 1) * sizes[:, None]
        explained = (sizes**2).cumsum(1)
        needed = 1 + (explained < self.n_components * explained[:, -1:]).sum(1).max()
        count = min(needed if self.n_components < 1 else int(self.n_components), sizes.shape[1])
        return {}, {f"component {n + 1}": places[..., n].reshape(features.shape[:3]).clip(0) for n in range(count)}
