"""Train and then test a script's Estimator, if it has data for each.

If the file defines fepipe_run or fastestimator_run, that is called instead.
"""

from argparse import Namespace

from fepipe._cli._options import add_run, run_options
from fepipe._cli._script import Script

configure = add_run


def execute(args: Namespace) -> None:
    script = Script(args)
    options = run_options(args)
    for name in ("fepipe_run", "fastestimator_run"):
        if script.defines(name):
            script.call(name, **options)
            return
    estimator = script.estimator()
    modes = estimator.pipeline.get_modes()
    if modes != {"test"}:
        estimator.fit(**options)
    if "test" in modes:
        options.pop("warmup", None)
        estimator.test(**options)
