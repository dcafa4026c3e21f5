"""Run every test on one op, and report."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

from fepipe._core import checks
from fepipe._core.blame import add_context
from fepipe._core.keys import MODES, Names, parse_keys, title
from fepipe._core.table import format_table
from fepipe._core.values import Keys
from fepipe.backends._protocol import Backend
from fepipe.backends._registry import get_backend
from fepipe.debug._op_check._alignment import Roles, keeps_annotations, roles_in
from fepipe.debug._op_check._batches import has_the_right_gradient, keeps_samples_apart
from fepipe.debug._op_check._extremes import gradient_error, stays_finite
from fepipe.debug._op_check._repeating import can_be_replayed, can_be_sent, leaves_its_input
from fepipe.debug._op_check._trial import Outcome, as_arrays, trial_of
from fepipe.errors import ConfigError
from fepipe.ops._runner import keys_after, lone_node, ops_in
from fepipe.ops.numpyop._base import NumpyOp, require_sample
from fepipe.ops.numpyop._boxes import FORMATS
from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._gradient import FGSM, GradientOp
from fepipe.ops.tensorop._plan import backend_of_batch, common_backend, models_of, own_batch
from fepipe.ops.tensorop._update import UpdateOp

_DETAIL_WIDTH = 88


@dataclass(frozen=True, repr=False)
class OpCheck:
    """The outcome of `check_op`, which is true unless a test has failed. As text it is the table.

    Attributes:
        tests: by name, each with its `status` ("passed", "failed" or "not applicable") and `detail`.
    """

    op: str
    tests: dict[str, Outcome]

    @property
    def failures(self) -> dict[str, str]:
        """The evidence of each test that has failed."""
        return {name: outcome.detail for name, outcome in self.tests.items() if outcome.status == "failed"}

    def __bool__(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        """pytest shows about 240 characters of this."""
        if not self.failures:
            return f"<{self.op} fails no test>"
        return f"<{self.op} fails {', '.join(self.failures)}: {next(iter(self.failures.values()))}>"

    def __str__(self) -> str:
        rows = [
            (name, outcome.status, line) if number == 0 else ("", "", line)
            for name, outcome in self.tests.items()
            for number, line in enumerate(textwrap.wrap(outcome.detail, _DETAIL_WIDTH, break_long_words=False))
        ]
        return f"{self.op}\n{format_table(('test', 'result', 'detail'), rows)}"


def _backend_for(op: TensorOp, batch: Mapping[str, object], name: str | None) -> Backend | None:
    own = common_backend(models_of([op]))
    named = None if name is None else get_backend(name)
    if own is not None and named not in (None, own):
        raise ConfigError(f"backend is {name!r}, but the model of {title(op)} is of the other framework.")
    if isinstance(ops_in([op])[0], FGSM | GradientOp | UpdateOp):
        raise ConfigError(
            f"{title(op)} differentiates what the ops before it have computed, so it cannot run alone. Test them "
            "together, with one mode, as in check_op(Fuse([Watch('x'), model_op, loss, op]), batch)."
        )
    return own or named or backend_of_batch(batch)


def check_op(
    op: NumpyOp | TensorOp,
    sample: Mapping[str, object],
    mode: str = "train",
    *,
    backend: str | None = None,
    image: str | None = None,
    masks: Names = None,
    boxes: Names = None,
    box_format: str | None = None,
    verbose: bool = True,
) -> OpCheck:
    """Test one op alone, and print a table. `assert check_op(op, sample)` makes a test for pytest.

    The op, its models, the sample and the random generators stay as they were.

    | Test | Fails if |
    |---|---|
    | "input" | `forward` writes into what it is given |
    | "replay" | the same seed gives another result |
    | "workers" | a NumpyOp cannot be sent to a worker process, or gives other values there |
    | "alignment" | a patch in the image leaves its mask or box, by over 2 pixels and 2% of the side, beyond any blur |
    | "finite" | a blank, constant, tiny or huge input gives NaN or infinity, also in the gradient, or a crash |
    | "gradient" | a TensorOp's gradient cannot be taken, or differs from finite differences |
    | "independence" | a sample's result depends on the others, or a loss is not a mean or sum over them |

    - A TensorOp that does either of the last two on purpose sets `stops_gradients = True` or `mixes_samples = True`.
      For "independence" a model runs in eval mode. For "finite", an error that the op raises itself passes.
    - `UpdateOp`, `GradientOp` and `FGSM` are tested in a `Fuse` with the ops before them. `Pack` runs only in a
      Pipeline.
    - Keypoints are not followed. A mask or box that is too large passes, a box up to twice its area.
    - A random op is tried with 13 seeds, so a rare branch may be missed.

    Args:
        sample: one sample for a NumpyOp, and a batch of at least three for a TensorOp. An error on it is raised.
        mode: what the op finds in `state["mode"]`.
        backend: "torch" or "tensorflow", for a TensorOp that has no model and is given arrays.
        image: the key of the image. It, `masks` and `boxes` are found by their values unless they are named.
        box_format: as for BboxParams. By default, any that fits the sample's boxes will do.
        verbose: print the table.
    """
    if not isinstance(op, NumpyOp | TensorOp):
        raise ConfigError(f"check_op takes a NumpyOp or a TensorOp, but was given {op!r}. Wrap a function in LambdaOp.")
    checks.one_of("mode", mode, MODES)
    checks.flag("verbose", verbose)
    named = Roles(
        image, parse_keys(masks), parse_keys(boxes), checks.one_of("box_format", box_format, (None, *FORMATS))
    )
    keys_after([lone_node(op)], require_sample(sample), mode, {})
    chosen = _backend_for(op, sample, backend) if isinstance(op, TensorOp) else None
    own: Keys = as_arrays(own_batch(sample, None)) if isinstance(op, TensorOp) else dict(sample)
    with trial_of(op, own, mode, chosen) as trial:
        roles = roles_in(trial, named) if isinstance(op, NumpyOp) else named
        try:
            replay = can_be_replayed(trial)
        except Exception as error:
            if isinstance(op, TensorOp) and chosen is None:
                add_context(error, "It ran on NumPy arrays. Give tensors, or backend='torch' or 'tensorflow'.")
            raise
        trial.repeats = replay.status == "passed"
        trial.gradient_error = gradient_error(trial)
        tests = {
            "input": leaves_its_input(trial),
            "replay": replay,
            "workers": can_be_sent(trial),
            "alignment": keeps_annotations(trial, roles),
            "finite": stays_finite(trial, roles.masks, roles.boxes),
            "gradient": has_the_right_gradient(trial),
            "independence": keeps_samples_apart(trial),
        }
    result = OpCheck(repr(op), tests)
    if verbose:
        print(result)
    return result
