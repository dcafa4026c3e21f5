"""Read a script's data once, and report what is wrong with it.

The Pipeline comes from the file's get_pipeline, or else its get_estimator. The exit status is 1 if there is a problem.
"""

from argparse import ArgumentParser, Namespace
from contextlib import closing

from fepipe._cli._options import add_script
from fepipe._cli._script import Script
from fepipe._pipeline._pipeline import Pipeline
from fepipe.errors import ConfigError


def configure(parser: ArgumentParser) -> None:
    add_script(parser)
    parser.add_argument("--mode", choices=("train", "eval", "test"), help="scan this mode's data alone")
    parser.add_argument("--epoch", type=int, default=1, help="the epoch whose data and ops to use (default: 1)")


def execute(args: Namespace) -> int:
    script = Script(args)
    if script.defines("get_pipeline"):
        pipeline = script.make("get_pipeline", Pipeline)
    elif script.defines("get_estimator"):
        pipeline = script.estimator().pipeline
    else:
        raise ConfigError(f"{script.path} must define a function get_pipeline or get_estimator.")
    with closing(pipeline):
        return 0 if pipeline.scan(args.mode, args.epoch).ok else 1
