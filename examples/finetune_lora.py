"""Fine-tune distilgpt2 with LoRA on a JSONL or text file. It needs transformers and peft.

fepipe train examples/finetune_lora.py --text notes.jsonl

A sample is a line's "text" in a .jsonl file, and otherwise a paragraph. If the run is killed, the same command resumes.
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import fepipe as fe
from fepipe.datasets import JSONLDataset, NumpyDataset
from fepipe.ops.numpyop import Batch, LambdaOp, RemoveIf
from fepipe.ops.tensorop import ModelOp, UpdateOp
from fepipe.traces import LRScheduler, Perplexity, RestoreWizard

NAME = "distilbert/distilgpt2"


def read_texts(path):
    if ".jsonl" in path.suffixes:
        return JSONLDataset(path, columns="text")
    paragraphs = (" ".join(part.split()) for part in path.read_text("utf-8-sig").split("\n\n"))
    return NumpyDataset({"text": [paragraph for paragraph in paragraphs if paragraph]})


def get_estimator(text, save_dir="lora", max_steps=200, eval_every=50, batch_size=4, merge_grad=2, length=128):
    fe.enable_deterministic(0)
    train = read_texts(Path(text))
    evaluation = train.split(0.1)
    tokenizer = AutoTokenizer.from_pretrained(NAME)

    def tokenize(paragraph):
        ids = tokenizer(paragraph + tokenizer.eos_token, truncation=True, max_length=length)["input_ids"]
        return {"input_ids": ids, "labels": ids}

    padding = {"input_ids": tokenizer.eos_token_id, "labels": -100}
    ops = [
        RemoveIf(lambda paragraph: not paragraph, inputs="text"),
        LambdaOp(tokenize, inputs="text", outputs=("input_ids", "labels")),
        Batch(batch_size, pad_value=padding, padding_mask={"input_ids": "attention_mask"}),
    ]

    def with_lora():
        base = AutoModelForCausalLM.from_pretrained(NAME)
        return get_peft_model(base, LoraConfig("CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True))

    model = fe.build(with_lora, lambda weights: torch.optim.AdamW(weights, lr=1e-3), model_name="lm")
    network = fe.Network(
        [
            ModelOp(model, inputs=("input_ids", "attention_mask", "labels"), outputs="loss"),
            UpdateOp(model, loss_name="loss", merge_grad=merge_grad, clip_norm=1.0),
        ]
    )

    def schedule(optimizer):
        return get_cosine_schedule_with_warmup(optimizer, max_steps // 10, max_steps)

    traces = [LRScheduler(model, scheduler=schedule), Perplexity("loss"), RestoreWizard(save_dir)]
    pipeline = fe.Pipeline(train, evaluation, ops=ops)
    return fe.Estimator(pipeline, network, traces=traces, log_steps=10, max_steps=max_steps, eval_every=eval_every)
