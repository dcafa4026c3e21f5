"""Test the Estimator that a script's get_estimator returns."""

import sys
from argparse import ArgumentParser, Namespace

from fepipe._cli._options import add_run, run_options
from fepipe._cli._script import Script
from fepipe._core.blame import quoted
from fepipe.backends._built import built


def configure(parser: ArgumentParser) -> None:
    add_run(parser, warmup=False)


def execute(args: Namespace) -> None:
    estimator = Script(args).estimator()
    estimator.test(**run_options(args))
    models = estimator.network.models
    fresh = [model.model_name for model in models if model.optimizer is not None and not built(model).loaded]
    if fresh and not estimator.system.global_step and estimator.system.rank == 0:
        # It is no warning, since the script may have loaded weights by the framework's own means.
        print(
            f"Note: fepipe loaded no weights into {quoted(fresh)}. If the script did not either, these figures are of "
            "untrained weights. Train with a RestoreWizard, give build a weights_path, or use `fepipe run`.",
            file=sys.stderr,
        )
