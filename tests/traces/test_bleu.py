import numpy as np
import pytest
import sacrebleu
from trace_kit import scoring

from fepipe.errors import DataError, ShapeError
from fepipe.traces import BleuScore, Trace

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(1, 6, (23, 9)) * (np.arange(9) < RNG.integers(1, 10, (23, 1)))
PRED = np.where(RNG.random(TRUTH.shape) < 0.25, RNG.integers(0, 6, TRUTH.shape), TRUTH)
PRED[3] = 0


def words(rows):
    return [" ".join("abcdef"[token] for token in row if token) for row in rows]


def oracle(pred, truth=TRUTH, n_gram=4):
    return pytest.approx(sacrebleu.BLEU(max_ngram_order=n_gram).corpus_score(words(pred), [words(truth)]).score / 100)


def bleu(truth, pred, batch_size=4, backend=None, **options):
    return scoring([BleuScore("y", "p", **options)], {"y": truth, "p": pred}, batch_size, backend)["bleu_score"]


@pytest.mark.parametrize(("batch_size", "n_gram"), [(1, 4), (5, 2), (23, 9)])
def test_tokens_equal_sacrebleu(batch_size, n_gram):
    assert bleu(TRUTH, PRED, batch_size, n_gram=n_gram) == oracle(PRED, n_gram=n_gram)
    assert bleu(TRUTH, PRED[:, :5], batch_size, n_gram=n_gram) == oracle(PRED[:, :5], n_gram=n_gram)


def test_scores_at_the_padding_do_not_count(backend):
    pred = np.where(TRUTH == 0, 3, PRED)
    scores = np.eye(6, dtype="f")[pred]
    assert bleu(TRUTH, scores, 5, backend) == oracle(PRED * (TRUTH > 0))
    assert bleu(TRUTH, scores.swapaxes(1, 2), 5, backend, class_axis=1) == oracle(PRED * (TRUTH > 0))
    with pytest.raises(ShapeError, match="class_axis"):
        bleu(TRUTH, scores.swapaxes(1, 2))


def test_text_with_several_references():
    pred = ["The cat, it sat on the mat.", "", "It costs $3.50 today!"]
    truth = [["The cat sat on the mat.", "A cat, it sat."], ["Nothing", "None"], ["It costs $3.50.", "Today it is $3"]]
    for tokenize in ("13a", "char"):
        expected = sacrebleu.corpus_bleu(pred, list(zip(*truth, strict=True)), tokenize=tokenize).score / 100
        assert bleu(truth, pred, 2, tokenize=tokenize) == pytest.approx(expected)
    first = [references[0] for references in truth]
    assert bleu(first, pred) == pytest.approx(sacrebleu.corpus_bleu(pred, [first]).score / 100)


def test_the_labels_of_padding_and_of_the_end():
    assert bleu([[0, 1, 2, 3, 9, 7]], [[0, 1, 7, 2, 3, 9, 4, 4]], pad_label=7, end_label=9) == pytest.approx(1)


def test_datasets_ranks_and_sentences():
    class Sentences(Trace):
        def on_batch_end(self, data):
            scores.extend(data.read_per_instance_logs()["bleu_score"])

    scores, parts = [], {"a": {"y": TRUTH[:7], "p": PRED[:7]}, "b": {"y": TRUTH[7:], "p": PRED[7:]}}
    logged = scoring([BleuScore("y", "p"), Sentences()], parts)
    assert (logged["bleu_score"], logged["bleu_score|a"]) == (oracle(PRED), oracle(PRED[:7], TRUTH[:7]))
    pairs = zip(words(PRED), words(TRUTH), strict=True)
    assert scores == pytest.approx([sacrebleu.sentence_bleu(x, [y]).score / 100 for x, y in pairs])
    ranks = [BleuScore("y", "p") for _ in parts]
    for trace, part in zip(ranks, parts.values(), strict=True):
        scoring([trace], part)
    trace.load_state_dict(trace.merge_states({}, [rank.state_dict() for rank in ranks]))
    trace.on_epoch_end(merged := {})
    assert merged == {"bleu_score": oracle(PRED)}


@pytest.mark.parametrize("pred", [words(PRED), PRED / 7, PRED[:, 0]])
def test_what_is_no_sentence_is_refused(pred):
    with pytest.raises(DataError, match="'p' must"):
        bleu(TRUTH, pred)


def test_text_counts_alike_in_a_column_and_as_bytes_and_single_words_are_refused():
    truth, pred = np.array(words(TRUTH)), np.array(words(PRED))
    assert bleu(truth[:, None], pred[:, None]) == oracle(PRED)
    assert bleu(truth.astype(bytes), pred.astype(bytes)) == oracle(PRED)
    with pytest.raises(DataError, match="Join its words"):
        bleu([["a", "b"]], [["a", "b"]])
