"""Gradients of a class's score by a model's input or by a layer's output, which explain a prediction."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import quoted
from fepipe._core.generators import RandomGenerators
from fepipe._core.keys import Names, parse_keys
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys, facts_of
from fepipe._network._network import Network
from fepipe.backends import gather_from_batch, get_gradient, to_number
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.errors import ConfigError, DataError, MissingKeyError, ShapeError
from fepipe.ops._op import State
from fepipe.ops.tensorop import ModelOp, TensorOp, Watch

CLASS, GRADIENT = "explained_class", "explained_gradient"
_CHANNELS = (1, 3, 4)


class _ScoreGradient(TensorOp):
    def fe_retain_graph(self, retain: bool | None = None) -> bool | None:
        return True

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        source, scores, asked = data
        if len(shape := tuple(getattr(scores, "shape", ()))) not in (1, 2):
            raise ShapeError(
                f"Only scores of shape (batch, classes) can be explained, but {self.inputs[1]!r} is "
                f"{shape or f'a {type(scores).__name__}'}. For others, take the gradient with GradientOp."
            )
        scores = scores if len(scores.shape) == 2 else scores[:, None]
        classes = np.where(to_number(asked) < 0, to_number(scores).argmax(1), to_number(asked))
        return [get_gradient(gather_from_batch(scores, classes), source, tape=state.get("tape")), classes]


class ScoreGradients:
    """Runs a model as in evaluation, and differentiates one output by the first input or by a layer's output."""

    def __init__(self, model: Model, inputs: Names, outputs: Names, score: str, layer: str | int | None = None) -> None:
        self.inputs = parse_keys(inputs)
        self.source = self.inputs[0] if layer is None else f"output of layer {layer}"
        written = outputs if layer is None else [*parse_keys(outputs), self.source]
        run = ModelOp(model, inputs, written, trainable=False, intermediate_layers=layer, channels_last=False)
        gradient = _ScoreGradient([self.source, score, CLASS], [GRADIENT, CLASS])
        self._network = Network([Watch(self.inputs[0]), run, gradient])

    def __call__(self, batch: Mapping[str, Any], classes: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Explain these classes, or by default each sample's likeliest."""
        given: Keys = {key: batch[key] for key in self.inputs}
        images = given[self.inputs[0]] = floats(self.inputs[0], given[self.inputs[0]])
        given[CLASS] = np.full(len(images), -1) if classes is None else classes
        with preserved(RandomGenerators()):
            results = self._network.transform(given, "test")
        return {key: to_number(value) for key, value in results.items() if key not in self.inputs[1:]}


def floats(key: str, images: object) -> np.ndarray:
    array = to_number(images)
    if array.ndim not in (3, 4) or array.dtype.kind in "OUS":
        raise DataError(f"Explanations are drawn for a batch of images, but {key!r} is {facts_of(images)}.")
    return array if array.dtype == np.float64 else array.astype(np.float32)


def channels_last(images: np.ndarray, usual_axis: int) -> np.ndarray:
    """Go by the framework's layout, unless only the other end can be a picture's channels."""
    if images.ndim == 3:
        return images[..., None]
    fitting = [axis for axis in (usual_axis, -usual_axis) if images.shape[axis] in _CHANNELS]
    return np.moveaxis(images, fitting[0] if fitting else usual_axis, -1)


class SaliencyNet:
    """Tells which pixels a model's choice of class rests on. It changes no weight, buffer, mode or random generator.

    Args:
        model_inputs: the keys that the model takes. The first holds the images.
        model_outputs: names for what it returns, as (batch, classes).
        outputs: a name for the map of each of them, or of the first few.
    """

    def __init__(self, model: Model, model_inputs: Names, model_outputs: Names, outputs: Names = "saliency") -> None:
        self._axis = built(model, "SaliencyNet").backend.tensors.channel_axis
        self.model_inputs, self.model_outputs = parse_keys(model_inputs), parse_keys(model_outputs)
        self.outputs = parse_keys(outputs)
        if not (self.model_inputs and 0 < len(self.outputs) <= len(self.model_outputs)):
            raise ConfigError("Saliency needs model_inputs, and one of model_outputs for each of its own outputs.")
        self._gradients = {
            name: (score, ScoreGradients(model, model_inputs, model_outputs, score))
            for name, score in zip(self.outputs, self.model_outputs, strict=False)
        }

    def attributions(
        self,
        batch: Mapping[str, Any],
        *,
        smoothing: int = 0,
        integrating: int = 0,
        stdev_spread: float = 0.15,
        magnitude: bool = False,
        baseline: float | None = None,
    ) -> Keys:
        """Return signed maps in the images' shape under `outputs`, and the chosen classes under `model_outputs`.

        A map is the gradient of the likeliest class's score. With one score for each sample, that is given as it is.

        Args:
            smoothing: average over so many noisy copies of each image (SmoothGrad). The noise is the same every time.
            integrating: integrate in so many steps from a baseline to the image (integrated gradients).
            stdev_spread: the noise's deviation, as a share of the image's range.
            magnitude: average the squares.
            baseline: a value for every pixel. The default is uniform noise over the image's range.
        """
        checks.whole_number("smoothing", smoothing, 0)
        checks.whole_number("integrating", integrating, 0)
        if absent := set(self.model_inputs) - batch.keys():
            raise MissingKeyError(f"The batch lacks {quoted(absent)} of model_inputs. Its keys are {quoted(batch)}.")
        key = self.model_inputs[0]
        images = floats(key, batch[key])
        low, high = (end(images, tuple(range(1, images.ndim)), keepdims=True) for end in (np.min, np.max))
        results = {}
        for name, (score, gradients) in self._gradients.items():
            plain = gradients(batch)
            rng, total = np.random.default_rng(0), np.zeros(images.shape)
            for _ in range(smoothing or 1):
                # All images share the draws, so that a map does not depend on the batch.
                end = images + rng.normal(0, stdev_spread if smoothing else 0, images.shape[1:]) * (high - low)
                start = low + rng.random(images.shape[1:]) * (high - low) if baseline is None else baseline
                shares = (np.arange(integrating) + 0.5) / integrating if integrating else [1.0]
                path = ({**batch, key: (start + share * (end - start)).astype(images.dtype)} for share in shares)
                found = sum(gradients(point, plain[CLASS])[GRADIENT] for point in path)
                found = found * (end - start) / integrating if integrating else found
                total += found**2 if magnitude else found
            results[name] = total / (smoothing or 1)
            results[score] = plain[CLASS] if plain[score].size > len(images) else plain[score].ravel()
        return results

    def _masks(self, batch: Mapping[str, Any], **settings: Any) -> Keys:
        results = self.attributions(batch, **settings)
        for name in self.outputs:
            maps = np.abs(channels_last(results[name], self._axis)).sum(-1)
            maps -= maps.min((1, 2), keepdims=True)
            # A few extreme pixels would leave all others black.
            top = np.percentile(maps, 99, (1, 2), keepdims=True)
            top = np.where(top > 0, top, maps.max((1, 2), keepdims=True))
            results[name] = (maps / np.where(top > 0, top, 1)).clip(0, 1)
        return results

    def get_masks(self, batch: Mapping[str, Any]) -> Keys:
        """Return the plain `attributions` as pictures: (batch, height, width), from 0 to 1."""
        return self._masks(batch)

    def get_integrated_masks(self, batch: Mapping[str, Any], nsamples: int = 25) -> Keys:
        """Like `get_masks`, for integrated gradients."""
        return self._masks(batch, integrating=nsamples)

    def get_smoothed_masks(
        self,
        batch: Mapping[str, Any],
        stdev_spread: float = 0.15,
        nsamples: int = 25,
        nintegration: int | None = None,
        magnitude: bool = True,
    ) -> Keys:
        """Like `get_masks`, for SmoothGrad, and with `nintegration` for smoothed integrated gradients."""
        noise = {"smoothing": nsamples, "stdev_spread": stdev_spread}
        return self._masks(batch, integrating=nintegration or 0, magnitude=magnitude, **noise)
