"""The Traces that join every run without being listed. Their tools are loaded only when there is work for them."""

import os

from fepipe._estimator._trace import Trace


class _OutOfMemoryAdvice(Trace):
    def on_failure(self, error: BaseException) -> None:
        from fepipe.debug._memory._out_of_memory import explain

        explain(error)


def automatic_traces() -> list[Trace]:
    if not os.environ.keys() & {"INF_CHECK", "DUMP_DIAGNOSTICS"}:
        return [_OutOfMemoryAdvice()]
    from fepipe.traces._diagnostics import switched_on

    return [_OutOfMemoryAdvice(), *switched_on()]
