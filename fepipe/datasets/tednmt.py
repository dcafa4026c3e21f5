"""Sentences of TED talks, in pairs of languages (Qi and others, 2018)."""

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError

__all__ = ["load_data"]

_SOURCES_OF = {"en": "az az_tr be be_ru gl gl_pt pt ru tr", "pt": "es fr he it ru"}
_OPTIONS = [f"{source}_to_{target}" for target, sources in _SOURCES_OF.items() for source in sources.split()]


def load_data(
    root_dir: PathLike | None = None, translate_option: str = "az_to_en", *, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset, NumpyDataset]:
    """Return training, evaluation and test pairs of sentences, `source` and `target`.

    Args:
        translate_option: "az", "az_tr", "be", "be_ru", "gl", "gl_pt", "pt", "ru" or "tr" followed by "_to_en", or
            "es", "fr", "he", "it" or "ru" followed by "_to_pt". Of two source languages, only the first is evaluated.
    """
    first, second = checks.one_of("translate_option", translate_option, _OPTIONS).split("_to_")
    sides = {"train": first.replace("_", "-"), "dev": first[:2], "test": first[:2]}
    names = [f"datasets/{translate_option}/{side}.{part}" for part in sides for side in (sides[part], second)]
    texts, parts = [], []
    for origin, content in SOURCES["tednmt"].read(names, SOURCES["tednmt"].folder(root_dir), mirror).items():
        with reading(origin):
            texts.append([line.strip() for line in content.decode("utf-8-sig").removesuffix("\n").split("\n")])
    for name, sources, targets in zip(names[::2], texts[::2], texts[1::2], strict=True):
        if len(sources) != len(targets):
            raise DataError(f"{name} has {len(sources)} lines, but its translation has {len(targets)}.")
        pairs = [pair for pair in zip(sources, targets, strict=True) if all(pair)]
        if len(pairs) < len(sources):
            warn(f"{len(sources) - len(pairs)} line(s) of {name} or its translation are empty, and are left out.")
        parts.append(NumpyDataset({"source": [x for x, _ in pairs], "target": [y for _, y in pairs]}))
    return parts[0], parts[1], parts[2]
