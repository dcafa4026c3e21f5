"""Hand a loop's events to the tools that want them."""

from collections.abc import Sequence
from typing import Any

from fepipe.debug._watch._run import WatchedRun


class Audience:
    """The tools that override each event of a `listener` class. One that raises is dropped, under its `TITLE`."""

    def __init__(self, run: WatchedRun, listener: type) -> None:
        self._run = run
        self._listener = listener
        self._methods: dict[str, list[Any]] = {name: [] for name in vars(listener) if not name.startswith("_")}
        self.tools: list[Any] = []

    def seat(self, host: object, tools: Sequence[object]) -> None:
        """The host hears each event first. It calls `tell` itself for those that it overrides."""
        self.tools = list(tools)
        for tool in tools:
            self.wake(tool)
        for event in self._methods:
            if not self._overrides(host, event):
                setattr(host, event, lambda *arguments, event=event: self.tell(event, *arguments))

    def _overrides(self, owner: object, event: str) -> bool:
        return getattr(type(owner), event) is not getattr(self._listener, event)

    def wake(self, tool: object) -> None:
        for event, methods in self._methods.items():
            hearing = [tool, *(method.__self__ for method in methods)]
            own = (each for each in self.tools if each in hearing and self._overrides(each, event))
            self._methods[event] = [getattr(each, event) for each in own]

    def excuse(self, tool: object, *events: str) -> None:
        """Tell a tool no more of these events, or of any. Each call costs a small model's step a little."""
        for event in events or self._methods:
            self._methods[event] = [method for method in self._methods[event] if method.__self__ is not tool]

    def tell(self, event: str, *arguments: object) -> None:
        for method in self._methods[event]:
            try:
                method(*arguments)
            except Exception as error:
                self._run.drop(method.__self__.TITLE, error)
                self.excuse(method.__self__)

    def call(self, name: str, *arguments: object) -> None:
        """Call a method of every tool that has not been dropped, whatever it hears."""
        for tool in self.tools:
            self._run.attempt(tool.TITLE, getattr(tool, name), *arguments)
