"""Step through a model's forward and backward pass at a prompt."""

import fnmatch
import pdb
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fepipe._core.blame import did_you_mean
from fepipe._instrument._events import TensorEvent
from fepipe._instrument._instrumentation import tapping
from fepipe._instrument._layers import backend_of_models, chosen_layers
from fepipe.backends._protocol import Model, Tensor
from fepipe.debug._looks import statistics, values_of

_HELP = """\
n, next        go to the next layer; so does an empty line
c, continue    run to the end of the block
u, until NAME  run until a layer of that name or pattern
if CONDITION   run until it holds, such as `if data.max() > 100`, `if nan` or `if backward`
p, print EXPR  print `data`, `grad` or any expression
pdb            open pdb here; its `c` comes back to this prompt
q, quit        leave the block at once
Expressions and pdb see: data and grad (arrays; grad is None going forward), name, layer, backward, nan, np"""
_COMMANDS = ("next", "continue", "until", "if", "print", "pdb", "quit", "help")

Scope = dict[str, Any]


class _Quit(BaseException):
    """It is no Exception, so that neither a framework nor the user's loop catches it."""


class _Stepper:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        # None once the user has said to continue.
        self._stops_at: Callable[[Scope], object] | None = lambda scope: True
        # Only a backward pass that is still to come holds on to an event.
        self._outputs: WeakKeyDictionary[TensorEvent, np.ndarray] = WeakKeyDictionary()

    def on_output(self, event: TensorEvent, tensor: Tensor) -> None:
        if self._stops_at is not None:
            self._outputs[event] = np.array(values_of(tensor))
            self._visit(event, tensor, None)

    def on_gradient(self, event: TensorEvent, gradient: Tensor) -> None:
        if self._stops_at is not None:
            self._visit(event, gradient, np.array(values_of(gradient)))

    def _visit(self, event: TensorEvent, tensor: Tensor, grad: np.ndarray | None) -> None:
        data = self._outputs[event]
        backward = grad is not None
        scope = {"data": data, "grad": grad, "name": event.name, "layer": event.layer, "backward": backward, "np": np}
        scope["nan"] = not np.isfinite(data if grad is None else grad).all()
        try:
            if not (self._stops_at and self._stops_at(scope)):
                return
        except Exception as error:
            print(f"The condition failed here: {type(error).__name__}: {error}")
        print(f"{'backward' if backward else 'forward '} {event} ({type(event.layer).__name__})  {statistics(tensor)}")
        while True:
            try:
                word, _, rest = input("(fepipe) ").strip().partition(" ")
            except EOFError:
                print("\nThe input has ended, so the run goes on.")
                word, rest = "continue", ""
            try:
                if self._obey(word, rest.strip(), scope):
                    return
            except Exception as error:
                print(f"{type(error).__name__}: {error}")

    def _obey(self, word: str, rest: str, scope: Scope) -> bool:
        """Carry out a command, and tell whether the run goes on."""
        match word:
            case "" | "n" | "next":
                self._stops_at = lambda scope: True
                return True
            case "c" | "continue":
                self._stops_at = None
                return True
            case "u" | "until":
                if wanted := {name for name in self._names if name == rest or fnmatch.fnmatchcase(name, rest)}:
                    self._stops_at = lambda scope: scope["name"] in wanted
                    return True
                print(f"No layer matches {rest!r}.{did_you_mean(rest, self._names)} For a condition, use `if`.")
            case "if":
                condition = compile(rest, "<condition>", "eval")
                needs_grad = "grad" in condition.co_names
                self._stops_at = lambda scope: (scope["backward"] or not needs_grad) and eval(condition, scope)
                return True
            case "p" | "print":
                print(eval(rest or ("grad" if scope["backward"] else "data"), scope))
            case "pdb":
                pdb.Pdb(nosigint=True).run("pass", scope)
            case "q" | "quit":
                raise _Quit
            case "h" | "help":
                print(_HELP)
            case _:
                print(f"There is no command {word!r}.{did_you_mean(word, _COMMANDS)} `help` lists them.")
        return False


@contextmanager
def debug_model(model: Model | Sequence[Model], *, layers: object = None) -> Iterator[None]:
    """Step through a model at a prompt, layer by layer, forward and backward: `with debug_model(model): ...`.

    | Command | Effect |
    |---|---|
    | `n`, `next`, empty line | Go to the next layer. |
    | `c`, `continue` | Run to the end of the block. The end of standard input does the same. |
    | `u NAME`, `until NAME` | Run until a layer of that name or pattern. |
    | `if CONDITION` | Run until it holds: `if data.max() > 100`, `if backward`, `if nan` (NaN or infinity). |
    | `p EXPR`, `print EXPR` | Print `data`, `grad` or any expression. |
    | `pdb` | Open pdb. Its `c` returns to the prompt. |
    | `q`, `quit` | Leave the block at once. The code after it runs. |

    Expressions and pdb see `data` and `grad` (NumPy copies), `name`, `layer`, `backward`, `nan` and `np`.

    Args:
        model: a torch or Keras model, or a list of them.
        layers: names, patterns such as "encoder.*", classes or layers. None stops at all.
    """
    stepper = _Stepper([name for name, _ in chosen_layers(*backend_of_models(model), layers)])
    with suppress(_Quit), tapping(model, stepper.on_output, stepper.on_gradient, layers=layers):
        yield
