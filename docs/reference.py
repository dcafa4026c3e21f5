"""Make the API reference show each public class as `help` does, where its source alone does not tell."""

import importlib
import inspect
import re
from pathlib import Path

import griffe

# Their classes are plain, and importing them would load a framework.
LEFT_AS_READ = "fepipe.architectures"
INTERNAL = set(re.sub("#.*", "", Path(__file__).with_name("api").joinpath("internal.txt").read_text()).split())
CODE_OR_MARKUP = re.compile(r"(`[^`]*`)|[<*]|(?<=>)_|_(?=<)")


def public_classes(module):
    for name in module.exports or ():
        if module[str(name)].is_class:
            yield getattr(importlib.import_module(module.path), str(name)), module[str(name)]
    for child in list(module.members.values()):
        if not child.is_alias and child.is_module and child.name[0] != "_" and child.path != LEFT_AS_READ:
            yield from public_classes(child)


def constructor(cls):
    """Spell out the parameters that a family of ops shares, and those of an inherited `__init__`."""
    parameters = []
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        kind = griffe.ParameterKind[parameter.kind.name.lower()]
        if name[0] != "_":
            parameters.append(griffe.Parameter(name, kind=kind, default="..." if "<" in str(default) else default))
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))


def add_stock_modules(pkg):
    """Most stock datasets are modules that are made on import, and have no file to read."""
    datasets, read = importlib.import_module("fepipe.datasets"), pkg["datasets"]
    for name in datasets.__all__:
        if name not in read.members or read.members[name].is_attribute:
            home = getattr(datasets, name).load_data.__module__
            reader = pkg[f"{home.removeprefix('fepipe.')}.{name}"]
            read.set_member(name, made := griffe.Module(name, filepath=reader.filepath))
            shown = {key: getattr(reader, key) for key in ("parameters", "returns", "docstring", "lineno", "endlineno")}
            made.set_member("load_data", griffe.Function("load_data", **shown))
            made.exports = ["load_data"]


class AsAtRunTime(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Keep "<title>" and "*" outside backticks from being read as HTML and emphasis."""
        if obj.docstring:
            obj.docstring.value = CODE_OR_MARKUP.sub(lambda m: m[1] or f"&#{ord(m[0])};", obj.docstring.value)

    def on_class_members(self, *, cls, **_):
        for name in INTERNAL & cls.members.keys():
            del cls.members[name]

    def on_package(self, *, pkg, **_):
        add_stock_modules(pkg)
        classes = dict(public_classes(pkg))
        for cls, read in classes.items():
            read = read.final_target if read.is_alias else read
            public_bases = [base for base in cls.__mro__[1:] if base in classes]
            for parent in read.mro():
                for name, member in parent.members.items():
                    is_shown = name in read.members and read.members[name].has_docstring
                    if name[0] != "_" and not is_shown and not any(hasattr(base, name) for base in public_bases):
                        read.members[name] = griffe.Alias(name, member, parent=read)
                        read.members[name].public = True
            if inspect.isfunction(cls.__init__):
                read.set_member("__init__", constructor(cls))
