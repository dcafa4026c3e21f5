"""Tell from a function's bytecode what it reads, as paths such as `self.config["rate"]`."""

import dis
import functools
import types
from dataclasses import dataclass, field
from typing import NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Link(NamedTuple):
    """An attribute's name, or the key of an item."""

    key: object
    is_item: bool = False


@dataclass
class Path:
    """It starts at a variable, or, where `root` is None, at a value that was computed."""

    root: str | None
    is_global: bool = False
    links: list[Link] = field(default_factory=list)


@dataclass
class Reads:
    """`stored` names the attributes and variables that the code assigns, other than its local ones."""

    paths: list[Path] = field(default_factory=list)
    stored: set[str] = field(default_factory=set)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _variables(instruction: dis.Instruction) -> list[Path]:
    """One instruction may load two."""
    name, value = instruction.opname, instruction.argval
    if name in _GLOBALS or name == "LOAD_DEREF" or "LOAD_FAST" in name:
        return [Path(root, name in _GLOBALS) for root in (value if isinstance(value, tuple) else [value])]
    return []


@functools.lru_cache(4096)
def reads_of(code: types.CodeType) -> Reads:
    """The functions and comprehensions inside the code count too."""
    reads = Reads()
    path: Path | None = None
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for before, this, after in zip([None, *instructions], instructions, instructions[1:], strict=False):
        path = None if this.is_jump_target else path
        if variables := _variables(this):
            reads.paths += variables
            path = variables[-1]
        elif this.opname in _ATTRIBUTES:
            if path is None or this.opname == "LOAD_SUPER_ATTR":
                reads.paths.append(path := Path(None))
            path.links.append(Link(this.argval))
        elif path and this.opname in _CONSTANTS and _is_subscript(after):
            path.links.append(Link(this.argval, True))
        elif path and this.opname in _CONSTANTS and isinstance(this.argval, str):
            if path.links[-1:] == [Link("get")]:
                path.links[-1] = Link(this.argval, True)
            elif any(called.root in ("getattr", "hasattr") for called in reads.paths[-2:-1]):
                path.links.append(Link(this.argval))
            path = None
        elif not (_is_subscript(this) and before and before.opname in _CONSTANTS):
            if this.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                reads.stored.add(this.argval)
            path = None
    for inner in (reads_of(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        reads.paths += inner.paths
        reads.stored |= inner.stored
    return reads
