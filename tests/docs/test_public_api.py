"""The public API, held in public_api.txt with one fact a line. `make api` writes that file anew.

A member is listed at the first public class that has it. A class in <brackets> cannot be imported, but a public call
returns it.
"""

import argparse
import ast
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

import pytest

import fepipe
from fepipe._cli import _parsers

SNAPSHOT = Path(__file__).with_name("public_api.txt")
INTERNAL = set(re.sub("#.*", "", (SNAPSHOT.parents[2] / "docs/api/internal.txt").read_text()).split())
PROTOCOLS = ("__call__", "__enter__", "__iter__", "__len__", "__getitem__", "__setitem__", "__bool__")


def public_modules(module=fepipe):
    yield module
    names = {found.name for found in pkgutil.iter_modules(getattr(module, "__path__", []))}
    # Most stock datasets have no file.
    names |= {name for name in getattr(module, "__all__", ()) if f"{module.__name__}.{name}" in sys.modules}
    for name in sorted(names):
        if not name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{module.__name__}.{name}"))


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "fepipe"


class Source(str):
    __repr__ = str.__str__


def default_of(parameter):
    """Spell a default as Python, and with no memory address."""
    value = parameter.default
    if value is parameter.empty:
        return value
    if isinstance(value, enum.Enum):
        return Source(f"{type(value).__name__}.{value.name}")
    if callable(value):
        return Source(getattr(value, "__name__", type(value).__name__).strip("<>").replace("lambda", "function"))
    return Source("...") if repr(value).startswith("<") else value


def parameters_of(function, bound=False):
    if isinstance(function, enum.EnumType):  # Each Python spells this one differently.
        return "(value)"
    try:
        parameters = list(inspect.signature(function).parameters.values())[bound:]
    except ValueError:  # An exception with the built-in constructor.
        return "(*args)"
    kept = [p.replace(annotation=p.empty, default=default_of(p)) for p in parameters if not p.name.startswith("_")]
    return str(inspect.Signature(kept))


@functools.cache
def attributes(cls):
    """Map each attribute that a class declares, or that its methods set, to its annotation or None."""
    found = dict(inspect.get_annotations(cls))
    for method in vars(cls).values():
        if inspect.isfunction(method) and Path(inspect.getfile(inspect.unwrap(method))).is_file():
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                target, hint = (node.target, node.annotation) if isinstance(node, ast.AnnAssign) else (node, None)
                is_set = isinstance(target, ast.Attribute) and isinstance(target.ctx, ast.Store)
                if is_set and ast.unparse(target.value) == "self" and found.get(target.attr) is None:
                    found[target.attr] = hint and ast.unparse(hint)
    return found


def own_members(cls):
    names = {*vars(cls), *attributes(cls)} - INTERNAL
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def members(cls):
    """Map each member to its parameters, or to "" for a property or attribute."""
    found = {}
    for name in sorted(set().union(*map(own_members, filter(is_ours, cls.__mro__)))):
        member = inspect.getattr_static(cls, name, None)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        found[name] = parameters_of(getattr(cls, name), inspect.isfunction(member)) if is_method else ""
    return found


def results_of(thing):
    """Yield the classes of fepipe that a function returns, or that a class's public members return or hold."""
    hints = []
    if inspect.isclass(thing):
        for name in members(thing):
            member = inspect.getattr_static(thing, name, None)
            yield from results_of(getattr(member, "fget", member))
        for owner in filter(is_ours, thing.__mro__):
            hints += [
                (owner, hint) for name, hint in attributes(owner).items() if name[0] != "_" and name not in INTERNAL
            ]
    elif inspect.isfunction(thing):
        hints = [(thing, inspect.get_annotations(thing).get("return"))]
    for owner, hint in hints:
        for module, word in re.findall(r"([\w.]+\.)?(\w+)", repr(hint)):
            named = getattr(sys.modules.get(module[:-1] or owner.__module__), word, None)
            if inspect.isclass(named) and is_ours(named) and not word.startswith("_"):
                yield named


def public_things():
    things = {}
    for module in public_modules():
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in getattr(module, "__all__", ())}
    waiting = list(things.values())
    for thing in waiting:
        for result in results_of(thing):
            if not any(result is known for known in waiting):
                waiting.append(result)
                things[f"<{result.__name__}>"] = result
    return things


def library_facts():
    things = public_things()
    names = {thing: name for name, thing in things.items() if inspect.isclass(thing) and name[0] != "<"}
    yield from (module.__name__ for module in public_modules())
    for name, thing in things.items():
        yield name + (parameters_of(thing) if callable(thing) and name[0] != "<" else "")
        if inspect.isclass(thing):
            bases = [base for base in thing.__mro__[1:] if base in names]
            foreign = [base for base in thing.__bases__ if not is_ours(base) and issubclass(base, BaseException)]
            yield from (f"{name} is a {base.__name__}" for base in bases + foreign)
            inherited = {name for base in bases for name in members(base)}
            yield from (f"{name}.{key}{tail}" for key, tail in members(thing).items() if key not in inherited)


def command_facts(parser):
    yield f"$ {parser.prog}"
    positionals = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_facts(command)
        elif not action.option_strings:
            is_required = action.required and action.nargs != argparse.REMAINDER  # As from Python 3.12.
            positionals.append(action.dest if is_required else f"{action.dest}={action.default!r}")
        elif action.dest != "help":
            for flag in action.option_strings:
                default = "" if action.default in (None, argparse.SUPPRESS) else f"={action.default!r}"
                yield f"$ {parser.prog} {flag}({'' if action.nargs == 0 else 'value' + (default or '=None')})"
                yield from (f"$ {parser.prog} {flag} {choice}" for choice in action.choices or ())
    flags = [action.dest for action in parser._actions if action.option_strings and action.required]
    if positionals or flags:
        yield f"$ {parser.prog} takes({', '.join(positionals + ['*'] * bool(flags) + flags)})"


def facts():
    return sorted({*library_facts(), *command_facts(_parsers()[0])})


def parse(parameters):
    """Return the positional names, each name's default (None if it has none), and which of * and ** it takes."""
    given = ast.parse(f"def f({parameters}: ...").body[0].args
    positional = [p.arg for p in given.posonlyargs + given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    names = positional + [p.arg for p in given.kwonlyargs]
    stars = {star for star, taken in (("*", given.vararg), ("**", given.kwarg)) if taken}
    return positional, {name: value and ast.unparse(value) for name, value in zip(names, defaults, strict=True)}, stars


def every_call_still_works(old, new):
    if not old or not new:
        return False
    (old_order, old_defaults, old_stars), (order, defaults, stars) = parse(old), parse(new)
    return (
        (order if "*" in old_stars else order[: len(old_order)]) == old_order
        and old_stars <= stars
        and all(name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items())
        and all(value or name in old_defaults for name, value in defaults.items())
    )


def compare(old_lines, new_lines):
    """Return the changes that break users' code, and those that only add."""
    old, new = ({line.partition("(")[0]: line for line in lines} for lines in (old_lines, new_lines))
    breaks = [f"gone: {line}" for name, line in old.items() if name not in new]
    additions = [f"new:  {line}" for name, line in new.items() if name not in old]
    for name in old:
        if old[name] != new.get(name, old[name]):
            harmless = every_call_still_works(old[name].partition("(")[2], new[name].partition("(")[2])
            (additions if harmless else breaks).append(f"was:  {old[name]}\nnow:  {new[name]}")
    return breaks, additions


def test_the_public_api_is_that_of_the_snapshot():
    breaks, additions = compare(SNAPSHOT.read_text().splitlines(), facts())
    told = ["These changes BREAK code that uses fepipe. Undo them.", *breaks] if breaks else []
    told += ["These only add. If they are meant to stay public, run `make api`.", *additions] if additions else []
    if told:
        pytest.fail("\n".join(told), pytrace=False)


def test_every_public_class_function_method_and_property_has_a_docstring():
    things, bare = public_things(), []
    for name, thing in things.items():
        # A dataclass with none is given its signature as one.
        if not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}("):
            bare.append(name)
        for key in members(thing) if inspect.isclass(thing) else ():
            member = getattr(thing, key, None)
            is_code = inspect.isroutine(member) or isinstance(member, property)
            if is_code and key not in PROTOCOLS and not inspect.getdoc(member):
                bare.append(f"{name}.{key}")
    assert not bare


def test_the_reference_has_every_public_module_and_returned_class():
    pages = "".join(page.read_text() for page in (SNAPSHOT.parents[2] / "docs" / "api").glob("*.md"))
    listed = set(re.findall(r"^::: (\S+)", pages, re.MULTILINE))
    assert {module.__name__ for module in public_modules() if hasattr(module, "__all__")} <= listed
    returned = {f"{cls.__module__}.{cls.__name__}" for name, cls in public_things().items() if name[0] == "<"}
    assert returned == {name for name in listed if "._" in name}


@pytest.mark.parametrize(
    ("now", "is_a_break"),
    [
        ("f(a, b=1, d=0, *, c=(2, 3))", False),
        ("f(a, b=1, *, d=0, c=(2, 3), **more)", False),
        ("f(a=0, b=1, c=(2, 3))", False),
        ("f(a, d=0, b=1, *, c=(2, 3))", True),
        ("f(a, b=2, *, c=(2, 3))", True),
        ("f(a, b, *, c=(2, 3))", True),
        ("f(a, *, b=1, c=(2, 3))", True),
        ("f(a, b=1, *, c=(2, 3), d)", True),
        ("f(a, b=1)", True),
        ("f", True),
    ],
)
def test_a_break_is_told_from_an_addition(now, is_a_break):
    breaks, additions = compare(["f(a, b=1, *, c=(2, 3))"], [now])
    assert (len(breaks), len(additions)) == (is_a_break, not is_a_break)


def test_a_new_name_for_an_old_one_is_both():
    assert compare(["m.old", "m.kept"], ["m.new", "m.kept"]) == (["gone: m.old"], ["new:  m.new"])


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in facts()))
