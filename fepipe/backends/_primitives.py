"""Watch every primitive that a framework runs eagerly, forward and backward."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._registry import adapter


@dataclass(frozen=True)
class Call:
    """One primitive. Tensors are floats only, each with an identity that holds while the tensor is kept alive.

    Attributes:
        name: "log", "div", "matmul" and so on. In the backward pass, it is the primitive being differentiated.
        inputs: with the values that they had before the call.
        site: what `Watch.site` returned when the forward primitive ran, or None where that is not known.
        constant: the primitive was given a NaN or an infinity as a plain number, or only hands on a stored value.
        unreplayable: it draws from a generator whose state cannot be saved.
    """

    name: str
    inputs: list[tuple[Hashable, Tensor]]
    outputs: list[tuple[Hashable, Tensor]]
    backward: bool
    site: Any
    constant: bool = False
    unreplayable: bool = False


class Watch:
    """Subclass it. What the two methods do to tensors is not watched."""

    paused = False

    def site(self) -> Any:
        """Say where the program is, for the backward pass to refer to."""
        return None

    def on_call(self, call: Call) -> None:
        raise NotImplementedError

    @contextmanager
    def pause(self) -> Iterator[None]:
        outer, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = outer


def watching(backend: Backend, watch: Watch) -> AbstractContextManager[None]:
    return adapter(backend, "primitives").watching(watch)


def identifier(backend: Backend) -> Callable[[Tensor], Hashable]:
    return adapter(backend, "primitives").identity
