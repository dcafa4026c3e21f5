"""The ops that are active for one mode, epoch and dataset, arranged into the stages that run them."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fepipe._core.keys import runs_in, title
from fepipe.errors import ConfigError
from fepipe.ops._op import Op
from fepipe.ops._runner import HIDDEN, Node, absent_writers, keys_after, keys_needed, missing_key, resolve, walk
from fepipe.ops.numpyop._base import NumpyOp, is_batched, is_pure
from fepipe.ops.numpyop._basic import Batch, Cache
from fepipe.ops.numpyop._geometric import GeometricOp
from fepipe.ops.numpyop._packing import Pack
from fepipe.ops.numpyop._reading import ReadImage
from fepipe.schedule import Scheduler, _at_epoch, _items_ever


@dataclass(frozen=True)
class RecipeStage:
    """Neighbouring ops that all take many samples at once, or that all run on one sample before the next.

    Attributes:
        crop: where the last op reads an image, the op after it if that at once crops the image.
    """

    nodes: Sequence[Node]
    batched: bool
    cached: bool
    crop: Node | None = None


def _crop_between(before: Sequence[Node], after: Sequence[Node]) -> Node | None:
    reader, crop = before[-1].op, after[0].op if after else None
    is_pair = isinstance(reader, ReadImage) and is_pure(reader) and len(reader.outputs) == 1
    return after[0] if is_pair and isinstance(crop, GeometricOp) and crop.only_crops(reader.outputs[0]) else None


def _stages(nodes: Iterable[Node], cached: bool) -> list[RecipeStage]:
    runs = [list(run) for _, run in itertools.groupby(nodes, lambda node: is_batched(node.op))]
    pairs = itertools.pairwise([*runs, []])
    return [RecipeStage(run, is_batched(run[0].op), cached, _crop_between(run, later)) for run, later in pairs]


def _split_at(nodes: list[Node], marker: type, mode: str) -> tuple[list[Node], Any, list[Node]]:
    places = [place for place, node in enumerate(nodes) if isinstance(node.op, marker)]
    if len(places) > 1:
        first, second = (title(nodes[place].op) for place in places[:2])
        raise ConfigError(f"{first} and {second} are both active in {mode} mode. Keep one, or give each its own mode.")
    return (nodes[: places[0]], nodes[places[0]].op, nodes[places[0] + 1 :]) if places else (nodes, None, [])


def _refuse_restacking(batch: Batch, later: Sequence[Node]) -> None:
    """An op that goes through a batch sample by sample stacks its results whenever their shapes happen to agree."""
    for node in walk(later):
        by_sample = getattr(type(node.op), "forward_batch", None) is NumpyOp.forward_batch and not node.children
        if by_sample and node.op.outputs and (keys := set(node.op.inputs).intersection(batch.as_list)):
            raise ConfigError(f"{node} would stack {min(keys)!r}, which Batch keeps as a list. Put it before Batch.")


class Plan:
    """What to do with samples. `keep` names the keys that will be read from the batches, or is None for all."""

    def __init__(
        self,
        ops: Sequence[Scheduler[Op] | Op],
        batch_size: Any,
        mode: str,
        epoch: int,
        ds_ids: Sequence[str],
        keep: Collection[str] | None = None,
    ) -> None:
        self.mode = mode
        self.keep = None if keep is None else frozenset(keep)
        self.hints = absent_writers(_items_ever(ops), mode)
        self.on_samples, batch, self.on_batches = _split_at(resolve(ops, "pipeline", mode, epoch, *ds_ids), Batch, mode)
        if late := _split_at(self.on_batches, Cache, mode)[1]:
            raise ConfigError(f"{title(late)} keeps single samples, so it must come before Batch.")
        self.batch: Batch = batch or Batch()
        self.on_samples, self.pack, between = _split_at(self.on_samples, Pack, mode)
        if misplaced := _split_at(self.on_batches, Pack, mode)[1] or (between and self.pack):
            raise ConfigError(f"{title(misplaced)} must come last, or just before Batch. Put later ops after a Batch.")
        if self.pack and self.batch.bucket_by:
            raise ConfigError(f"{title(self.pack)} gives rows of one length, so leave bucket_by out of the Batch.")
        # The rows of `predict` must keep their order, and its data may lack the key.
        is_bucketed = self.batch.max_tokens or mode != "infer"
        self.bucket_by = self.batch.bucket_by if is_bucketed else None
        # A source whose files can hold nulls sets this.
        self.keeps_nulls = False
        _refuse_restacking(self.batch, self.on_batches)
        # A Batch that also serves training is not asking for samples to go unscored.
        is_for_evaluation = mode != "infer" and not runs_in(self.batch, "train")
        self.drops_last = self.batch.drop_last and (mode == "train" or is_for_evaluation)
        self.batch_size: int | None = self.batch.batch_size or _at_epoch(batch_size, epoch)
        before, self.cache, after = _split_at(self.on_samples, Cache, mode)
        self.cached_nodes = before if self.cache else []
        collated = None
        if self.pack:
            collated = frozenset((*self.pack.inputs, "labels"))
        elif self.keep is not None and self.batch.collate_fn is None:
            needed = keys_needed(self.on_batches, self.keep)
            needed |= {key for key, mask in self.batch.padding_mask.items() if mask in needed}
            collated = frozenset(needed | ({self.bucket_by} if self.bucket_by else set()))
        stages = _stages(after if self.cache else before, False)
        self.recipe = Recipe(mode, _stages(self.cached_nodes, True), stages, self.hints, collated)

    @property
    def is_pooled(self) -> bool:
        """Whether samples are sorted or packed, many at a time, before they are batched."""
        return bool(self.pack or self.bucket_by)

    def keys_of_batch(self, sample_keys: Sequence[str]) -> list[str]:
        """Return the keys that `Batch` makes of samples with these. Outside training, labels may well be absent."""
        batch = self.batch
        for key in self.pack.inputs if self.pack else filter(None, [self.bucket_by]):
            if key not in sample_keys:
                raise missing_key(title(self.pack or batch), key, sample_keys, self.mode, self.hints)
        sample_keys = self.pack.outputs if self.pack else sample_keys
        for key in (*batch.inputs, *batch.as_list):
            if self.mode == "train" and key not in sample_keys:
                raise missing_key(title(batch), key, sample_keys, self.mode, self.hints)
        masks = [mask for key, mask in batch.padding_mask.items() if key in sample_keys]
        for mask in set(masks).intersection(sample_keys):
            raise ConfigError(
                f"{title(batch)} would write its padding mask over the samples' own {mask!r}. To keep theirs, give it "
                "a pad_value of 0 and leave out padding_mask. Or else give the mask another key."
            )
        return [*sample_keys, *masks]


@dataclass(frozen=True)
class Recipe:
    """The part of a plan that works on samples, which is all that a worker needs.

    Attributes:
        cached: the stages before a Cache.
        stages: the stages after it, or all of them.
        collated: the keys that go into batches, or None for all.
    """

    mode: str
    cached: Sequence[RecipeStage]
    stages: Sequence[RecipeStage]
    hints: dict[str, str]
    collated: frozenset[str] | None

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in (*self.cached, *self.stages) for node in stage.nodes]

    def keys_after(self, source_keys: Iterable[str]) -> list[str]:
        return [key for key in keys_after(self.nodes, source_keys, self.mode, self.hints) if not is_hidden(key)]

    def keys_to_load(self, source_keys: Iterable[str]) -> list[str]:
        if self.collated is None:
            return list(source_keys)
        needed = keys_needed(self.nodes, self.collated)
        return [key for key in source_keys if key in needed or is_hidden(key)]


def is_hidden(key: object) -> bool:
    return isinstance(key, str) and key.startswith(HIDDEN)
