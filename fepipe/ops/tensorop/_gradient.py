"""Ops that take gradients as data."""

import math

from fepipe._core import checks
from fepipe._core.keys import Names, parse_keys
from fepipe.backends import clip_by_value, get_gradient, reduce_max, reduce_min, sign, watch
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._registry import tensors_of
from fepipe.errors import ConfigError
from fepipe.ops._common import require_pairs, wrong_keys
from fepipe.ops._op import State
from fepipe.ops.tensorop._base import OpOfModel, TensorOp


class _NeedsGradients(TensorOp):
    def fe_retain_graph(self, retain: bool | None = None) -> bool | None:
        return True


class Watch(_NeedsGradients):
    """Let later ops differentiate by these keys, which hold floats. It goes before the ops that use them."""

    def __init__(self, inputs: Names, mode: Names = None, ds_id: Names = None) -> None:
        keys = parse_keys(inputs)
        if not keys:
            raise wrong_keys(self, "at least one key", inputs=keys)
        super().__init__(keys, keys, mode, ds_id)

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        # Watching marks a torch leaf for good, so it gets a view and the dataset's own stays as it is.
        views = (x[...] if getattr(x, "is_leaf", False) and not x.requires_grad else x for x in data)
        return [watch(view, state.get("tape")) for view in views]


class GradientOp(_NeedsGradients, OpOfModel):
    """Compute gradients by watched keys or by a model's weights. They can be differentiated again, as for a penalty.

    Args:
        finals: the keys to differentiate. Each is summed first.
        inputs: a watched key for each of `finals`.
        model: in place of `inputs`. Each output is then a list with a gradient for each trainable weight, or None
            for a weight that has no part, as `UpdateOp(gradients=...)` takes it.
    """

    def __init__(
        self,
        finals: Names,
        outputs: Names,
        inputs: Names = None,
        model: Model | None = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        self.finals = parse_keys(finals)
        sources = parse_keys(inputs)
        if bool(sources) == (model is not None):
            raise ConfigError("GradientOp differentiates by either inputs or a model's weights. Give exactly one.")
        super().__init__([*sources, *self.finals], outputs, mode, ds_id)
        require_pairs(self, finals=self.finals, outputs=self.outputs)
        if model is None:
            require_pairs(self, finals=self.finals, inputs=sources)
        else:
            built(model, "GradientOp")
        self.model = model
        self.out_list = True

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        sources, finals = data[: -len(self.finals)], data[-len(self.finals) :]
        if self.model is not None:
            sources = [built(self.model).backend.models.trainable(self.model)()] * len(finals)
        pairs = zip(finals, sources, strict=True)
        return [get_gradient(final, source, higher_order=True, tape=state.get("tape")) for final, source in pairs]


class FGSM(_NeedsGradients):
    """Make adversarial examples: move each element of `data` by `epsilon` in the direction that raises the loss.

    `Watch(data)` must come before the model runs.

    Args:
        clip_low: the least value of the result. By default it is the batch's least.
        clip_high: the greatest, likewise.
    """

    def __init__(
        self,
        data: str,
        loss: str,
        outputs: Names,
        epsilon: float = 0.01,
        clip_low: float | None = None,
        clip_high: float | None = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__([data, loss], outputs, mode, ds_id)
        require_pairs(self, data=[data], outputs=self.outputs)
        self.epsilon = checks.number("epsilon", epsilon)
        self.clip_low = None if clip_low is None else checks.number("clip_low", clip_low)
        least = -math.inf if self.clip_low is None else self.clip_low
        self.clip_high = None if clip_high is None else checks.number("clip_high", clip_high, least)
        self.mixes_samples = self.stops_gradients = clip_low is None or clip_high is None

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        clean, loss = data
        direction = sign(get_gradient(loss, clean, tape=state.get("tape")))
        fixed = tensors_of(clean).detach(clean)
        low = reduce_min(fixed) if self.clip_low is None else self.clip_low
        high = reduce_max(fixed) if self.clip_high is None else self.clip_high
        return clip_by_value(clean + self.epsilon * direction, low, high)
