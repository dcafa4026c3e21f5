"""Checks of what a model of sequences sees, and of what it is scored on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fepipe._core.values import leaves
from fepipe.debug._check._findings import Finding, Findings, found
from fepipe.debug._check._heads import Head
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import is_numbers, same
from fepipe.debug._check._registry import NotRunError, register_check
from fepipe.debug._check._tokens import NOISE, Sequences, Tokens, counted_rows, sequences_of

_FEWEST_LABELS, _FARTHEST = 12, 3


class _Match(NamedTuple):
    """In this share of the places, the label of row `grid[sample, n]` is the token at `n + offset`."""

    tokens: Tokens
    grid: np.ndarray
    offset: int
    share: float


def _classes(head: Head) -> np.ndarray | None:
    """The right class of each row."""
    return head.targets.argmax(1) if head.kind and head.kind.one_class and head.targets is not None else None


def _matches(tokens: Tokens, labels: np.ndarray, counted: np.ndarray) -> Iterator[_Match]:
    # The commonest label may be padding, which matches at every offset.
    telling = counted & (labels != np.bincount(labels[counted], minlength=1).argmax())
    for grid in tokens.grids(len(labels)):
        spare = tokens.ids.shape[1] - grid.shape[1]
        for offset in sorted({*range(_FARTHEST + 1), *range(spare, spare + _FARTHEST + 1)}):
            ids = tokens.ids[:, offset : offset + grid.shape[1]]
            rows = grid[:, : ids.shape[1]]
            hits = labels[rows] == ids
            # The label that ends a text is often left out of the input.
            judged = telling[rows] & (hits | ~tokens.padding[:, offset : offset + grid.shape[1]])
            if judged.sum() >= max(_FEWEST_LABELS, telling.sum() / 3) and hits[judged].mean() > 0.9:
                yield _Match(tokens, grid, offset, hits[judged].mean())


def _profile(sequences: Sequences, head: Head, match: _Match, counted: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Change the token that one row is scored on. Return that row's position, and how much each position changes."""
    tokens, grid, offset, _ = match
    places = range(1, min(grid.shape[1] - 2, tokens.ids.shape[1] - offset))
    scored = {place: np.flatnonzero(counted[grid[:, place - 1 : place + 3]].all(1)) for place in places}
    place = max(places, key=lambda n: (len(scored[n]), -abs(n - 4)), default=None)
    if place is None or not len(samples := scored[place][: max(len(grid) // 2, 1)]):
        return None
    where = np.zeros(tokens.ids.shape, bool)
    where[samples, place + offset] = True
    effect = sequences.effect(tokens, where)[sequences.heads.index(head)][grid]
    if np.delete(effect, samples, 0).max(initial=0) > NOISE:  # These were not samples, or they are mixed.
        return None
    return place, (effect[samples] * counted[grid[samples]]).mean(0)


def _verdict(head: Head, match: _Match, place: int, effect: np.ndarray, is_alone: bool) -> Finding | None:
    """Judge a head whose first position to see a token is not the one after that which is scored on it."""
    first, own = int(np.argmax(effect > NOISE)), int(effect.argmax())
    token = f"Prediction {place} is scored on token {place + match.offset} of the input"
    if first > place:
        evidence = f"{token}, but the last token that it sees lies {first - place} before that, instead of 1."
        return found("labels-shifted-twice", evidence, **head.truths_place)
    if own == place:
        # A model that sees all tokens may be an autoencoder, and one that corrects a text changes some.
        is_causal = first == place
        if match.share < 0.995 or not (is_causal or effect[own] > 3 * np.delete(effect, own).max()):
            return None
        evidence = f"{token}, which is the same token that it is made from, so the model learns to copy."
        return found("labels-not-shifted", evidence, level="error" if is_causal else "warning", **head.truths_place)
    if match.offset and 0 < own - place <= 2:
        evidence = f"{token}, and changes with that token, so the model can read the answer."
        return found("sees-ahead", evidence, level="error" if is_alone else "warning", **head.truths_place)
    return None


@register_check
def next_token_is_predicted(probe: FullProbe) -> Findings:
    """Where the labels are the input's own tokens, each prediction must see up to the token before its label."""
    if (sequences := sequences_of(probe)) is None:
        return
    findings, is_unsure = [], False
    for head in sequences.heads:
        if (labels := _classes(head)) is None or len(labels) < _FEWEST_LABELS:
            continue
        counted = counted_rows(probe, head)
        readings = [each for tokens in sequences.tokens for each in (tokens, tokens.transposed)]
        matches = [match for tokens in readings for match in _matches(tokens, labels, counted)]
        # A variational autoencoder shows its decoder a summary of the text, and pays for that with a second term.
        is_alone = all(same(probe.first_run.values[key], head.call.output) for key in head.losses)
        for match in sorted(matches, key=lambda each: -each.share)[:4]:
            place, effect = _profile(sequences, head, match, counted) or (0, np.zeros(1))
            if effect.max() <= NOISE:
                is_unsure = True
            elif np.argmax(effect > NOISE) == place + 1:
                return  # Other heads may look further ahead, and an encoder may get the same text.
            elif finding := _verdict(head, match, place, effect, is_alone):
                findings.append(finding)
    yield from findings[:1]
    if is_unsure:
        raise NotRunError("the predictions could not be matched with the positions of the tokens")


def _padded(sequences: Sequences | None) -> Iterator[Tokens]:
    for tokens in sequences.tokens if sequences else ():
        yield from [each for each in (tokens, tokens.transposed) if each.padding.any()][:1]


def _with_neighbours(marks: np.ndarray) -> np.ndarray:
    wider = np.pad(marks, ((0, 0), (1, 1)))
    return np.asarray(wider[:, :-2] | marks | wider[:, 2:])


def _rows_at(tokens: Tokens, marks: np.ndarray, rows: int) -> list[np.ndarray]:
    """List a prediction's rows at the marked tokens, for each order that they may be in. A shift may drop two."""
    grids = [grid for grid in tokens.grids(rows) if grid.shape[1] >= marks.shape[1] - 2]
    return [grid[marks[:, : grid.shape[1]]] for grid in grids]


@register_check
def padding_is_not_scored(probe: FullProbe) -> Findings:
    sequences = sequences_of(probe)
    for tokens in _padded(sequences):
        for head in sequences.heads if sequences else ():
            if (labels := _classes(head)) is None:
                continue
            # Beside a text, a place may rightly be scored on the token that starts or ends it.
            for padded in _rows_at(tokens, ~_with_neighbours(~tokens.padding), len(labels)):
                counted = counted_rows(probe, head)
                rows = padded[counted[padded]]
                if len(rows) >= max(6, counted.sum() / 20, 0.6 * len(padded)) and np.ptp(labels[rows]) == 0:
                    evidence = (
                        f"At least {len(rows)} of the {counted.sum()} positions that count in the first batch's loss "
                        f"are padding, all with the label {labels[rows[0]]}."
                    )
                    yield found("padding-in-loss", evidence, **head.truths_place)
                    return


def _sees_padding(probe: FullProbe, sequences: Sequences, tokens: Tokens) -> bool:
    where = ~_with_neighbours(~tokens.padding) & ~tokens.padding.all(1, keepdims=True)
    where[:, [0, -1]] = False  # To read just the last position is no fault of a mask.
    for head, effect in zip(sequences.heads, sequences.effect(tokens, where), strict=True):
        if head.axis is not None and head.prediction.shape[head.axis] == where.shape[1]:
            continue  # It has a score for each position, as for the start of an answer.
        for rows in _rows_at(tokens, _with_neighbours(tokens.padding), len(effect)):
            effect[rows] = 0
        if effect.max() > NOISE and effect[counted_rows(probe, head)].max(initial=0) > NOISE:
            return True
    return False


def _reach_of_a_token(sequences: Sequences, tokens: Tokens) -> int | None:
    """Return 0 if a padded text's tokens change no prediction, 1 if each changes just its own, and else None."""
    real = ~tokens.padding & tokens.padding.any(1, keepdims=True)
    if not len(samples := np.flatnonzero(real.sum(1) >= 4)):
        return None
    reach = 0
    for number in (1, -2):
        where = np.zeros(real.shape, bool)
        where[samples[0], np.flatnonzero(real[samples[0]])[number]] = True
        for effect in sequences.effect(tokens, where):
            reach = max(reach, int((effect > NOISE).sum()))
            if reach > (len(effect) > max(real.shape)):
                return None
    return reach


def _masks_of(probe: FullProbe, marks: np.ndarray) -> Iterator[str]:
    """Name the models' inputs that are set at these places."""
    for call in (call for call in probe.first_run.calls if call.runs_model):
        for key, value in call.inputs.items():
            arrays = (each for each in leaves(value) if is_numbers(each) and each.shape == marks.shape)
            if any(np.isin(each, (0, 1)).all() and (each != marks).sum(1).max() <= 1 for each in arrays):
                yield key


@register_check
def padding_is_masked(probe: FullProbe) -> Findings:
    """Recurrent nets and bags of words learn to live with padding, so only attention is held to a mask."""
    if (sequences := sequences_of(probe)) is None:
        return
    for tokens in _padded(sequences):
        marking_padding = next(_masks_of(probe, tokens.padding), None)
        key = marking_padding or next(_masks_of(probe, ~tokens.padding), None)
        attention = sequences.self_attention(tokens)
        if attention is None:
            real = ~tokens.padding & tokens.padding.any(1, keepdims=True)
            is_blind = not any(effect.any() for effect in sequences.effect(tokens, real))
            is_inverted = is_blind and _sees_padding(probe, sequences, tokens)
            sees_padding = False
        else:
            sees_padding = _sees_padding(probe, sequences, tokens)
            reach = _reach_of_a_token(sequences, tokens) if sees_padding or marking_padding else None
            is_inverted = reach is not None and (sees_padding or reach == 1)
        place: dict[str, Any] = attention.place if attention else {"layer": tokens.layer}
        if is_inverted:
            evidence = "A padded text's own tokens have no effect on its other positions, as under an inverted mask."
            yield found("mask-wrong", evidence, key=key, **place)
        elif sees_padding:
            evidence = "The predictions for real tokens change with the padding, so they depend on a batch's length."
            yield found("mask-wrong", evidence, level="warning", key=key, **place)


@register_check
def order_matters(probe: FullProbe) -> Findings:
    """Attention alone takes its tokens for a set."""
    if (sequences := sequences_of(probe)) is None:
        return
    for tokens in sequences.tokens:
        ids = tokens.ids
        # In a table, each column has ids of its own, which tell it from the others.
        is_table = sum(len(np.unique(column)) for column in ids.T) == len(np.unique(ids))
        if is_table or (attention := sequences.self_attention(tokens)) is None:
            continue
        if not sequences.is_steady:
            raise NotRunError("the loss is not computed in evaluation mode")
        order = np.indices(ids.shape)[1]
        for row, is_padding in zip(order, tokens.padding, strict=True):
            inner = np.flatnonzero(~is_padding)[1:-1]
            row[inner] = inner[::-1]
        moved = np.take_along_axis(ids, order, 1) != ids
        if moved.sum() < _FEWEST_LABELS or (by_order := sequences.effect_of_order(tokens, order)) > NOISE:
            continue
        if max(effect.max() for effect in sequences.effect(tokens, moved)) > 1000 * max(by_order, 1e-7):
            evidence = "With the tokens of each text in reverse order, the model predicts exactly the same."
            yield found("positions-ignored", evidence, **attention.place)
