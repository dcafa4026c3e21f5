"""Pad values by key, padding masks, and functions that return a dict."""

from collections import UserDict

import numpy as np
import pytest
from pipeline_kit import bits, epoch

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, DataError, MissingKeyError, OutputError, ShapeError
from fepipe.ops import tensorop
from fepipe.ops.numpyop import Batch, Cache, FilteredData, Fuse, LambdaOp
from fepipe.traces import Trace

MASK = {"ids": "mask"}
TEXTS = ["to be", "or not to be", "", "that is", "the question"]


def tokens():
    """The pad value is a real token too, and the second batch of two needs no padding."""
    ids = [[0, 5, 0], [7], [1, 0], [0, 2], []]
    return NumpyDataset({"ids": ids, "labels": [np.array(row, "int32") for row in ids]})


def lengths_of_words(text):
    ids = [len(word) for word in text.split()]
    return UserDict(attention_mask=[1] * len(ids), unused="text", input_ids=ids)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("as_dataset", [tokens, lambda: tokens()[:]], ids=["columns", "samples"])
def test_each_key_is_padded_as_torch_pads_it(size, as_dataset):
    import torch

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value).tolist()

    batch = Batch(size, pad_value={"ids": 0, "labels": -100, "absent": 1}, padding_mask=MASK)
    batches = epoch(fe.Pipeline(as_dataset(), ops=batch), shuffle=False)
    assert len(batches) == -(-5 // size)
    for number, found in enumerate(batches):
        rows = tokens()["ids"][number * size :][:size]
        assert found["ids"].tolist() == padded(rows, 0)
        assert found["labels"].tolist() == padded(rows, -100)
        assert found["mask"].tolist() == padded([[1] * len(row) for row in rows], 0)
        assert (found["labels"].dtype, found["mask"].dtype) == (np.int32, np.int64)


def test_a_mask_has_the_shape_of_its_key_also_where_arrays_agree():
    data = [{"x": np.ones(shape)} for shape in [(1, 2), (2, 1), (2, 2), (2, 2)]]
    pipeline = fe.Pipeline(data, ops=Batch(2, pad_value=np.nan, padding_mask={"x": "mask"}))
    uneven, even = epoch(pipeline, shuffle=False)
    assert uneven["mask"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert np.array_equal(even["mask"], np.ones((2, 2, 2)))
    assert pipeline.transform(data[0], "train")["mask"].tolist() == [[[1, 1]]]


def test_entries_of_a_dict_have_pad_values_of_their_own():
    data = [{"t": {"a": [1] * n, "b": [1] * n}} for n in (1, 2)]
    batch = fe.Pipeline(data, ops=Batch(2, pad_value={"t.a": 8, "t.b": 9})).get_results()
    assert (batch["t"]["a"].tolist(), batch["t"]["b"].tolist()) == ([[1, 8], [1, 1]], [[1, 9], [1, 1]])
    with pytest.raises(ShapeError, match=r"none for 't\.a'"):
        fe.Pipeline(data, ops=Batch(2, pad_value={"t": 0})).get_results()


def test_a_ragged_key_with_no_pad_value_is_named_by_a_batch_and_by_a_scan():
    pipeline = fe.Pipeline(tokens(), ops=Batch(2, pad_value={"ids": 0, "label": -100}))
    with pytest.raises(ShapeError, match=r"'labels' cannot .* sample 1 .* none for 'labels'.*Did you mean 'label'"):
        pipeline.get_results()
    (problem,) = pipeline.scan(verbose=False).datasets[0].problems()
    assert problem.startswith("'labels' is mostly")


class Keeps(Trace):
    def __init__(self, key):
        super().__init__(key)
        self.seen = []

    def on_batch_end(self, data):
        self.seen += fe.backends.to_number(data[self.inputs[0]]).tolist()


@pytest.mark.parametrize("later", [[], [LambdaOp(lambda mask: mask, "mask", "mask")]], ids=["alone", "with an op"])
def test_a_run_that_reads_only_the_mask_gets_it(later):
    pipeline = fe.Pipeline(None, None, tokens(), ops=[Batch(2, pad_value={"ids": 0}, padding_mask=MASK), *later])
    network = fe.Network([tensorop.LambdaOp(lambda mask: mask.sum(1), "mask", "length")])
    estimator = fe.Estimator(pipeline, network, 1, traces=[keeps := Keeps("length")])
    estimator.test()
    assert keeps.seen == [3, 1, 2, 2, 0]
    (first, _) = estimator.predict({"ids": [[0], [0, 0], [4]]}, outputs="length")
    assert first["length"].tolist() == [1, 2]
    assert epoch(pipeline, "test", output_keys="mask")[0]["mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_only_training_needs_every_masked_key():
    batch = Batch(2, pad_value=0, padding_mask={"ids": "mask", "label": "label_mask"})
    pipeline = fe.Pipeline(tokens(), tokens(), ops=batch)
    assert set(pipeline.get_results("eval")) == {"ids", "labels", "mask"}
    with pytest.raises(MissingKeyError, match=r"Batch .* reads 'label'.*Did you mean 'labels'"):
        pipeline.get_results()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pad_value": {"ids": "0"}}, r"pad_value\['ids'\] must be a number"),
        ({"pad_value": {"ids": None}}, "must be a number.* no pad_token_id, use its eos_token_id"),
        ({"pad_value": {0: 0}}, "A key must be"),
        ({"pad_value": 0, "padding_mask": "mask"}, "must be a dict"),
        ({"pad_value": {"labels": 0}, "padding_mask": MASK}, "'ids', which is not padded"),
        ({"pad_value": 0, "padding_mask": {"ids": "ids"}}, "a key of its own"),
        ({"pad_value": 0, "padding_mask": {"a": "mask", "b": "mask"}}, "a key of its own"),
        ({"pad_value": {"t.boxes": 0}, "as_list": "t"}, "cannot both pad"),
        ({"collate_fn": dict, "padding_mask": MASK}, "not both"),
        ({"collate_fn": dict, "as_list": "t"}, "not both"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Batch(2, **arguments)


def test_a_mask_that_would_be_wrong_is_refused():
    overwriting = Batch(2, pad_value=0, padding_mask={"ids": "labels"})
    with pytest.raises(ConfigError, match="over the samples' own 'labels'"):
        epoch(fe.Pipeline(tokens(), ops=overwriting), output_keys="ids")
    with pytest.raises(ConfigError, match="without a batch_size"):
        fe.Pipeline(tokens(), ops=Batch(pad_value=0, padding_mask=MASK)).get_results()
    with pytest.raises(DataError, match="'ids' holds a str"):
        fe.Pipeline([{"ids": "text"}], ops=Batch(1, pad_value=0, padding_mask=MASK)).get_results()


def test_several_outputs_are_taken_from_a_dict_by_name():
    tokenize = LambdaOp(lengths_of_words, "text", ("input_ids", "attention_mask"))
    ops = [Fuse([tokenize]), Cache(), Batch(3, pad_value={"input_ids": -1, "attention_mask": 0})]
    batch = fe.Pipeline(NumpyDataset({"text": TEXTS}), ops=ops).get_results()
    assert batch["input_ids"].tolist() == [[2, 2, -1, -1], [2, 3, 2, 2], [-1] * 4]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0], [1] * 4, [0] * 4]
    assert (batch["input_ids"].dtype, "unused" in batch) == (np.int64, False)


@pytest.mark.parametrize("kind", [LambdaOp, tensorop.LambdaOp])
def test_one_output_holds_the_whole_dict_unless_it_picks(kind):
    def run(outputs):
        return kind(lambda x: {"b": x + 2, "a": x + 1}, "x", outputs).transform({"x": np.zeros(1)})

    assert run("a")["a"] == run(["a"])["a"] == {"a": 1, "b": 2}
    assert run(("a", "b")) == {"x": 0, "a": 1, "b": 2}
    assert run({"b": "picked"}) == {"x": 0, "picked": 2}
    with pytest.raises(OutputError, match=r"a dict of .* no 'c'"):
        run(("a", "c"))
    with pytest.raises(OutputError, match=r"picks 'a' from a dict, but got a tuple"):
        kind(lambda x: (x,), "x", {"a": "b"}).transform({"x": np.zeros(1)})


def test_a_function_that_picks_may_still_filter():
    assert isinstance(LambdaOp(FilteredData, None, {"a": "b"}).transform({}), FilteredData)


@pytest.mark.slow
def test_a_real_tokenizer_gives_its_own_padded_batch_in_workers_too():
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    except OSError as error:
        pytest.skip(f"The tokenizer cannot be downloaded: {error}")
    texts = [*TEXTS, "It ends.<|endoftext|>"]
    expected = dict(tokenizer(texts, padding=True, return_tensors="np"))
    keys, pad = ("input_ids", "attention_mask"), {"input_ids": tokenizer.pad_token_id}
    own_mask = [LambdaOp(tokenizer, "text", keys), Batch(6, pad_value=pad | {"attention_mask": 0})]
    made_mask = [LambdaOp(tokenizer, "text", {keys[0]: keys[0]}), Batch(6, pad_value=pad, padding_mask=dict([keys]))]
    whole_batch = [Batch(6), LambdaOp(lambda text: tokenizer(text, padding=True), "text", keys)]
    cached = [own_mask[0], Cache(), own_mask[1]]
    for ops, workers in [(own_mask, 0), (own_mask, 2), (made_mask, 0), (whole_batch, 0), (cached, 0)]:
        pipeline = fe.Pipeline(NumpyDataset({"text": texts}), ops=ops, num_process=workers)
        assert bits(epoch(pipeline, shuffle=False, output_keys=keys)) == bits([expected])
        pipeline.close()
