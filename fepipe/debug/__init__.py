"""Tools that find what is wrong with a run. Start with `watch` for any script, or `check` for an Estimator.

These take a closer look at a few steps. They work on a plain torch or Keras model in your own loop, and around
`estimator.fit(eager=True)` and `network.transform`:

| Tool | Answers |
|---|---|
| `NaNDetector` | Which layer is the first with a NaN or an infinity in its output or gradient? |
| `checked` | Which tensor operation made it, on which line? |
| `trace_level` | What runs, with which shapes and values? |
| `debug_model` | What is in each tensor? It stops at a prompt after each layer. |
| `check_gradients` | Is this gradient right? |
| `ModelProfiler` | Which layer takes the time and the memory? |
| `Timer` | How long does this block take? |
| `LeakFinder` | What makes the memory grow? |
| `attach_diagnostics` | Which layers are dead, saturated, exploding or hardly learning? |
| `synchronous_kernels` | Which line launched the GPU kernel that failed? |

Most are `with` blocks:

```python
import torch

from fepipe.debug import ModelProfiler, NaNDetector, trace_level

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
x = torch.randn(16, 4)
with trace_level(2, model, layers=torch.nn.Linear):
    model(x).sum().backward()
with ModelProfiler(model) as profiler:
    model(x).sum().backward()
print(profiler)

model[2].bias.data[0] = float("nan")
with NaNDetector(model):
    model(x)
```

```text
forward  0 (Linear)  (16, 8) float32 -1.846 .. 1.725, mean -0.06333, std 0.6739
...
NonFiniteError: The output of layer '2' (Linear) is the first that is not finite.
```

The tools that hook layers share these rules:

- They read every tensor, which is slow, and remove their hooks when the block ends, even after an exception.
- `layers=` takes a name, a pattern such as `"encoder.*"`, a class, a layer, or a list of those.
- A layer is seen when it is called, as in `layer(x)`, and not through a direct call of its `forward`.
- A shared layer is reported at each call. Each tensor of a tuple or dict is reported on its own, as `head['logits']`.
- An output that the framework does not differentiate, such as that of a frozen first layer, has no gradient. Neither
  has a Keras softmax whose loss reads its cached logits.
- Within a block, a `tf.function` or a `torch.compile`d model runs eagerly. A graph that is traced all the same, as by
  `get_concrete_function` or `fit()` without `eager=True`, runs unwatched, with a warning. A concrete function from
  before the block runs unwatched without one.
"""

from typing import TYPE_CHECKING

from fepipe._core.lazy import on_first_use

if TYPE_CHECKING:
    from fepipe._instrument._events import Subscriber
    from fepipe.debug._check._findings import CheckResult, Finding
    from fepipe.debug._check._loop_watch import watch_loop
    from fepipe.debug._check._registry import Probe, register_check
    from fepipe.debug._check._running import check
    from fepipe.debug._diagnostics._health import DiagnosticsSummary
    from fepipe.debug._diagnostics._hooks import maybe_register_inf_check_hooks, register_inf_check_hooks
    from fepipe.debug._diagnostics._model import (
        ModelDiagnostic,
        attach_diagnostics,
        load_diagnostics,
        maybe_attach_diagnostics,
    )
    from fepipe.debug._diagnostics._statistics import TensorDiagnostic, TensorDiagnosticOptions
    from fepipe.debug._diff._diff import DiffResult, diff, record
    from fepipe.debug._gradient_check import GradientCheck, check_gradients
    from fepipe.debug._memory._allocations import allocations
    from fepipe.debug._memory._leaks import LeakFinder
    from fepipe.debug._memory._usage import memory_usage
    from fepipe.debug._nan._capsules import replay
    from fepipe.debug._nan._checked import checked, synchronous_kernels
    from fepipe.debug._nan._detector import NaNDetector, NaNFinding
    from fepipe.debug._nan._report import NaNReport
    from fepipe.debug._op_check._check_op import OpCheck, check_op
    from fepipe.debug._past._batch_at import batch_at
    from fepipe.debug._report._page import report
    from fepipe.debug._saliency import SaliencyNet
    from fepipe.debug._speed._model_profiler import ModelProfiler
    from fepipe.debug._speed._profile import Profile
    from fepipe.debug._speed._timer import Timer
    from fepipe.debug._spikes._report import SpikeReport
    from fepipe.debug._stepper import debug_model
    from fepipe.debug._structure._summaries import graph, summarize
    from fepipe.debug._trace_level import trace_level
    from fepipe.debug._watch._result import WatchResult
    from fepipe.debug._watch._watch import watch
else:
    __getattr__, __dir__ = on_first_use()

__all__ = [
    "CheckResult",
    "DiagnosticsSummary",
    "DiffResult",
    "Finding",
    "GradientCheck",
    "LeakFinder",
    "ModelDiagnostic",
    "ModelProfiler",
    "NaNDetector",
    "NaNFinding",
    "NaNReport",
    "OpCheck",
    "Probe",
    "Profile",
    "SaliencyNet",
    "SpikeReport",
    "Subscriber",
    "TensorDiagnostic",
    "TensorDiagnosticOptions",
    "Timer",
    "WatchResult",
    "allocations",
    "attach_diagnostics",
    "batch_at",
    "check",
    "check_gradients",
    "check_op",
    "checked",
    "debug_model",
    "diff",
    "graph",
    "load_diagnostics",
    "maybe_attach_diagnostics",
    "maybe_register_inf_check_hooks",
    "memory_usage",
    "record",
    "register_check",
    "register_inf_check_hooks",
    "replay",
    "report",
    "summarize",
    "synchronous_kernels",
    "trace_level",
    "watch",
    "watch_loop",
]
