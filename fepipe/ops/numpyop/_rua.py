"""Random unidimensional augmentation: a policy with one number to tune."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws, derive_keys
from fepipe._core.keys import Names, title, to_list
from fepipe._instrument._events import Subscriber
from fepipe.errors import ConfigError
from fepipe.ops import _wrapping as wrapping
from fepipe.ops._common import require_pairs
from fepipe.ops._op import State
from fepipe.ops._runner import Node, declared_ops, lone_node, walk
from fepipe.ops.numpyop._affine import AlongOneAxis, ShearX, ShearY, TranslateX, TranslateY
from fepipe.ops.numpyop._base import Kind, NumpyOp, mode_in
from fepipe.ops.numpyop._basic import LambdaOp
from fepipe.ops.numpyop._batched import UnivariateOp
from fepipe.ops.numpyop._blur import Sharpness
from fepipe.ops.numpyop._colour import Color
from fepipe.ops.numpyop._histograms import AutoContrast, Contrast, Equalize
from fepipe.ops.numpyop._maps import rotations
from fepipe.ops.numpyop._meta import Fuse, NumpyMetaOp
from fepipe.ops.numpyop._rows import Rows
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._tone import Brightness, Posterize, Solarize

_TOP_LEVEL = 30
_MOST_TURNS = 5


class _Identity(UnivariateOp):
    _kind = Kind.INDEX_MAP
    _sets_form = False

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        return stack

    def is_left_out(self, mode: str) -> bool:
        return self._works_in_place() and mode != "train"


class _Rotate(AlongOneAxis):
    _limit_name = "limit"
    limit = (-90.0, 90.0)

    def _matrices(self, amounts: np.ndarray, height: int, width: int) -> np.ndarray:
        return rotations(amounts)


# Each at its strength for the top level.
_DEFAULTS: dict[str, Callable[..., NumpyOp]] = {
    "Rotate": _Rotate,
    "Identity": _Identity,
    "AutoContrast": AutoContrast,
    "Equalize": partial(Equalize, eq_mode="pil"),
    "Posterize": partial(Posterize, num_bits=(1, 8)),
    "Solarize": partial(Solarize, threshold=(0, 256)),
    **{op.__name__: partial(op, limit=0.9) for op in (Sharpness, Contrast, Color, Brightness)},
    **{op.__name__: partial(op, shear_coef=0.5) for op in (ShearX, ShearY)},
    **{op.__name__: partial(op, shift_limit=0.33) for op in (TranslateX, TranslateY)},
}


class _Picks(NumpyMetaOp):
    """Run an evenly chosen op `turns` times over. A fraction of a turn is the chance of one more."""

    _is_drawn = True

    def __init__(self, ops: Sequence[NumpyOp], turns: float) -> None:
        self._adopt(ops)
        for op in self.ops:
            wrapping.require_no_removal(self, op)
        self.turns = turns
        outputs = wrapping.distinct(*(op.outputs for op in self.ops))
        self._declare(wrapping.distinct(*(op.inputs for op in self.ops), outputs), outputs)

    def _route(self, node: Node, rows: Rows, state: State, subscriber: Subscriber | None) -> None:
        if self.skips_draws(mode_in(state)):
            return
        rng_keys = rows.rng_keys
        for turn in range(int(np.ceil(self.turns))):
            rows.rng_keys = derive_keys(rng_keys, turn)
            draws = Draws(rows.rng_keys ^ np.uint64(node.rng_key))
            choices = np.where(draws.random() < self.turns - turn, draws.integers(0, len(self.ops) - 1), len(self.ops))
            self._branch(choices, node.children, rows, state, subscriber)
        rows.rng_keys = rng_keys


class RUA(Fuse):
    """Apply a few randomly chosen ops, whose number and strength both grow with `level`.

    For images that are neither grey nor RGB, pass `choices="!Color"`.

    Args:
        choices: a list of "defaults", names from the defaults, or "!name" for all defaults but that one, and of ops
            that have a method `set_rua_level(magnitude_coef)`. It is called on a copy, with `level / 30`. The defaults
            are Rotate, Identity, AutoContrast, Equalize, Posterize, Solarize, Sharpness, Contrast, Color,
            Brightness, ShearX, ShearY, TranslateX and TranslateY.
        level: from 0, which applies one op, to 30, which applies five, or as many as there are to choose from.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        choices: str | NumpyOp | Sequence[str | NumpyOp] = "defaults",
        level: float = 18,
    ) -> None:
        self.level = checks.number("level", level, 0, _TOP_LEVEL)
        keys = NumpyOp(inputs, outputs, mode, ds_id)
        require_pairs(self, inputs=keys.inputs, outputs=keys.outputs)
        entries = to_list(choices)
        names = _default_names([entry for entry in entries if isinstance(entry, str)])
        given = declared_ops([entry for entry in entries if not isinstance(entry, str)], NumpyOp, "RUA", "")
        ops: list[Any] = [_DEFAULTS[name](keys.outputs, keys.outputs) for name in names] + copy.deepcopy(given)
        if not ops:
            raise ConfigError(f"RUA needs at least one op to choose from, but choices={choices!r} leaves none.")
        for op in ops:
            _set_level(op, self.level / _TOP_LEVEL)
            for node in walk([lone_node(op)]):
                node.op.mode = node.op.mode or keys.mode
                node.op.ds_id = node.op.ds_id or keys.ds_id
            wrapping.require_agreement(self, keys, op, "mode", "ds_id")
        turns = 1 + (min(len(ops), _MOST_TURNS) - 1) * self.level / _TOP_LEVEL
        super().__init__([_Identity(keys.inputs, keys.outputs, keys.mode, keys.ds_id), _Picks(ops, turns)])


def _default_names(entries: list[str]) -> list[str]:
    left_out = [entry[1:] for entry in entries if entry.startswith("!")]
    if (left_out and len(left_out) < len(entries)) or ("defaults" in entries and len(entries) > 1):
        raise ConfigError(f"choices takes 'defaults', names or negated names, but cannot mix them as in {entries}.")
    for name in left_out or entries:
        checks.one_of("Each name in choices", name, [*_DEFAULTS] if left_out else ["defaults", *_DEFAULTS])
    return [name for name in _DEFAULTS if name not in left_out] if left_out or "defaults" in entries else entries


def _set_level(op: object, magnitude: float) -> None:
    if hasattr(op, "set_rua_level"):
        op.set_rua_level(magnitude_coef=magnitude)
    elif isinstance(op, NumpyMetaOp | LambdaOp | _Identity):
        for inner in op.child_ops():
            _set_level(inner, magnitude)
    else:
        raise ConfigError(
            f"{title(op) if isinstance(op, NumpyOp) else op} cannot be one of RUA's choices, because it has no method "
            "set_rua_level(magnitude_coef). Subclass it and add one that scales its strength, or does nothing."
        )
