"""The check for random numbers that repeat."""

import re
import types

from fepipe._core.digest import digest
from fepipe._core.files import is_library_file
from fepipe._core.generators import private_generators
from fepipe._core.users_code import reachable_from, users_classes
from fepipe._pipeline._sources import is_loader
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import OpCall, is_numbers, same
from fepipe.debug._check._registry import register_check
from fepipe.debug._check._samples import changes_by_op, random_keys
from fepipe.ops._runner import lone_node, walk

_SEEDING = re.compile(r"seed|manual_seed|set_seed|set_random_seed|default_rng|RandomState|Random")


def _sets_a_seed(op: object) -> bool:
    """Tell whether a user's op names a way to seed, in the code that runs for each sample."""
    entries = [getattr(type(op), "forward", None), getattr(op, "fn", None)]
    functions = [*entries, *(value for entry in entries if entry for value in reachable_from(entry))]
    codes = (f.__code__ for f in functions if isinstance(f, types.FunctionType))
    return any(_SEEDING.fullmatch(name) for c in codes if not is_library_file(c.co_filename) for name in c.co_names)


@register_check
def draws_differ(probe: FullProbe) -> Findings:
    for call in probe.first_run.calls:
        if _repeats_its_draws(probe, call):
            evidence = "It sets a seed, so it gets the same random numbers in every step."
            yield found("repeated-randomness", evidence, call.node, key=call.node.op.outputs[0])
    if is_loader(probe.source()):
        source = probe.loader()
        shared = getattr(source, "num_workers", 0) and getattr(source, "worker_init_fn", None) is None
        if shared and (generators := private_generators(source.dataset, depth=3)):
            evidence = (
                f"The dataset holds a {type(generators[0][0]).__name__}, and each worker of the DataLoader starts "
                "every epoch from the same copy of it."
            )
            yield found("repeated-randomness", evidence, fix="Use np.random or torch, which each worker seeds.")
        return
    for node, changes in changes_by_op(probe, "train").items():
        op = next((inner.op for inner in walk([node]) if _sets_a_seed(inner.op)), None)
        if op is not None and op.mode == {"train"} and not random_keys(changes):
            evidence = "It sets a seed, so it gets the same random numbers each time a sample is read."
            yield found("repeated-randomness", evidence, lone_node(op), key=next(iter(op.outputs), None))


def _repeats_its_draws(probe: FullProbe, call: OpCall) -> bool:
    op = call.node.op
    is_users = users_classes(type(op)) or hasattr(op, "fn")
    if call.runs_model or not (is_numbers(call.output) and is_users and op.mode == {"train"} and _sets_a_seed(op)):
        return False
    again = probe.run(again=True).call_of(call.node)
    return again is not None and digest(again.inputs) == digest(call.inputs) and same(again.output, call.output)
