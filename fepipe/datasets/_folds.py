"""K-fold splits, on scikit-learn's splitters."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.seeds import deterministic_seed
from fepipe.datasets._base import Dataset, Indexable
from fepipe.datasets._batches import BatchDataset
from fepipe.datasets._memory import as_dataset
from fepipe.datasets._per_sample import PerSample, class_numbers, numbered, values_for
from fepipe.datasets._wrappers import InterleaveDataset
from fepipe.errors import ConfigError

_SPLIT_BY_MEMBER = (BatchDataset, InterleaveDataset)


def kfold(
    dataset: Indexable,
    folds: int = 5,
    *,
    seed: int | None = None,
    stratify: PerSample | None = None,
    group: PerSample | None = None,
) -> list[tuple[Any, Any]]:
    """Return a (train, evaluation) pair for each fold of a cross-validation.

    Each sample is evaluated in one fold, and trained on in the others. The dataset stays as it is, and the parts share
    its arrays. The folds are those of scikit-learn's `KFold`, `StratifiedKFold`, `GroupKFold` or
    `StratifiedGroupKFold`, shuffled. Every fold has some of each member of a BatchDataset or InterleaveDataset.

    Args:
        dataset: any that has `split`, or a DataFrame.
        seed: gives other folds. The default is 0, or that of `enable_deterministic`.
        stratify: a key, or one value for each sample, whose proportions every fold keeps as far as it can.
        group: the same for a value, such as a patient, whose samples are never on both sides. That holds across the
            members of a BatchDataset or InterleaveDataset too.
    """
    dataset = as_dataset(dataset)
    if not isinstance(dataset, Dataset):
        raise ConfigError(
            f"kfold needs one of fepipe's datasets, such as NumpyDataset, not a {type(dataset).__name__}."
        )
    checks.whole_number("folds", folds, 2)
    seed = (deterministic_seed() or 0) if seed is None else checks.whole_number("seed", seed, -math.inf)
    members = list(_members(dataset).values())
    owners = np.repeat(np.arange(len(members)), list(map(len, members)))
    # Every fold needs some of each member, so members count as classes.
    classes = owners if len(members) > 1 else None
    if stratify is not None:
        classes = class_numbers("stratify", _joined("stratify", stratify, members)) * len(members) + owners
    groups = None if group is None else numbered("group", _joined("group", group, members))
    pairs = []
    for held_out in _held_out(len(owners), folds, seed, classes, groups):
        rests, parts = {}, {}
        for number, member in enumerate(members):
            rests[id(member)], parts[id(member)] = _split(member, held_out[owners == number], folds)
        pairs.append((_rebuilt(dataset, rests), _rebuilt(dataset, parts)))
    return pairs


def _members(dataset: Indexable) -> dict[int, Indexable]:
    """Return the datasets that hold the samples by their ids, so that one which is used twice is split alike."""
    if isinstance(dataset, _SPLIT_BY_MEMBER):
        return {name: inner for member in dataset.datasets for name, inner in _members(member).items()}
    if not hasattr(dataset, "split"):
        raise ConfigError(f"A member ({type(dataset).__name__}) has no split. Make the folds of the data first.")
    return {id(dataset): dataset}


def _joined(argument: str, given: PerSample, members: Sequence[Indexable]) -> np.ndarray:
    if len(members) > 1 and not isinstance(given, str):
        raise ConfigError(f"For a dataset with several members, {argument} must be a key that all of them have.")
    return np.concatenate([values_for(argument, given, member) for member in members])


def _held_out(
    length: int, folds: int, seed: int, classes: np.ndarray | None, groups: np.ndarray | None
) -> list[np.ndarray]:
    """Return for each fold a mask of the samples that it evaluates."""
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    plain, stratified = (KFold, StratifiedKFold) if groups is None else (GroupKFold, StratifiedGroupKFold)
    splitter = (plain if classes is None else stratified)(folds, shuffle=True, random_state=seed % 2**32)
    samples = np.arange(length)
    try:
        return [np.isin(samples, chosen) for _, chosen in splitter.split(samples, classes, groups)]
    except ValueError as error:
        raise ConfigError(f"These {length} samples do not make {folds} folds, so ask for fewer. {error}") from error


def _split(dataset: Any, held_out: np.ndarray, folds: int) -> tuple[Indexable, Indexable]:
    if held_out.all() or not held_out.any():
        raise ConfigError(
            f"A {type(dataset).__name__} of {len(dataset)} samples has too few samples or groups for {folds} folds: "
            "one side of a fold would be empty. Ask for fewer."
        )
    rest = copy.copy(dataset)
    return rest, rest.split(np.flatnonzero(held_out))


def _rebuilt(dataset: Indexable, replacements: Mapping[int, Indexable]) -> Indexable:
    if not isinstance(dataset, _SPLIT_BY_MEMBER):
        return replacements[id(dataset)]
    twin = copy.copy(dataset)
    twin.datasets = [_rebuilt(member, replacements) for member in dataset.datasets]
    return twin
