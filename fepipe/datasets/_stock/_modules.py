"""Make a module for each stock dataset that has no file of its own. Its reader is imported on first use."""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

_READERS = {
    "_arrays": ("cifair10", "cifair100", "cifar100", "em_3d", "svhn_cropped"),
    "_files": ("cub200", "horse2zebra", "montgomery", "nih_chestxray", "omniglot", "svhn"),
    "_texts": ("imdb_review", "mitmovie_ner", "penn_treebank", "tednmt", "wikitext_103"),
}


def _reader(home: str, name: str, attribute: str) -> object:
    if attribute != "load_data":
        raise AttributeError(f"module 'fepipe.datasets.{name}' has no attribute {attribute!r}")
    return getattr(importlib.import_module(f"{__package__}.{home}"), name)


def add_modules() -> None:
    for home, names in _READERS.items():
        for name in names:
            module = module_from_spec(ModuleSpec(f"fepipe.datasets.{name}", None))
            vars(module).update(__all__=["load_data"], __getattr__=partial(_reader, home, name))
            module.__doc__ = f"The stock dataset {name}."
            sys.modules[module.__name__] = module
