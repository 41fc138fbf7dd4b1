"""Checks on a pretrained language model that packed rows give the loss of unpacked examples.

Downloads the model from Hugging Face, and requires `torch`, `transformers` and `datasets`.
"""

import argparse
import inspect
import textwrap
from pathlib import Path

import datasets
import numpy as np
import torch
from common import print_versions, report_target
from transformers import AutoModelForCausalLM, AutoTokenizer

import jbatch

IGNORE_INDEX = -100


def read_texts(path, max_count):
    """Returns lines of `path`, or without a path, paragraphs of the source of `textwrap`."""
    if path:
        texts = Path(path).read_text("utf-8").splitlines()
    else:
        texts = inspect.getsource(textwrap).split("\n\n")
    return [text for text in texts if len(text.split()) > 3][:max_count]


def tokenize_texts(texts, tokenizer, max_length):
    """Returns a `Dataset` whose labels exclude the first third of each text, as a prompt."""

    def encode_example(example):
        token_ids = tokenizer(example["text"], truncation=True, max_length=max_length)["input_ids"]
        prompt_length = len(token_ids) // 3
        labels = [IGNORE_INDEX] * prompt_length + token_ids[prompt_length:]
        return {"input_ids": token_ids, "labels": labels}

    return datasets.Dataset.from_dict({"text": texts}).map(encode_example)


def compute_unpacked_loss(model, dataset):
    """Returns the summed loss as `model` computes it per example, without jbatch."""
    total_loss = 0.0
    for example in dataset:
        input_ids = torch.tensor([example["input_ids"]])
        labels = torch.tensor([example["labels"]])
        label_count = int((labels[:, 1:] != IGNORE_INDEX).sum())
        total_loss += model(input_ids, labels=labels).loss.item() * label_count
    return total_loss


def compute_packed_loss(model, loader, isolate_segments=True):
    total_loss = 0.0
    for batch in loader:
        inputs = {"input_ids": batch.tokens["input_ids"]}
        if isolate_segments:
            inputs["position_ids"] = batch.positions
            inputs["attention_mask"] = np.where(batch.attention_mask(), 0, -np.inf).astype("f4")
        logits = model(**{key: torch.tensor(value) for key, value in inputs.items()}).logits
        labels = torch.tensor(batch.targets["labels"]).long()
        total_loss += torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE_INDEX, reduction="sum"
        ).item()
    return total_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", help="text file with one example per line (default: built-in)")
    parser.add_argument("--examples", type=int, default=48)
    parser.add_argument("--length", type=int, default=256)
    args = parser.parse_args()
    print_versions("torch", "transformers", "datasets")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()
    dataset = tokenize_texts(read_texts(args.text, args.examples), tokenizer, args.length)
    fill_values = {"input_ids": tokenizer.eos_token_id, "labels": IGNORE_INDEX}
    loader = jbatch.SequenceLoader(
        dataset, args.length, batch_size=2, layout="packed", shuffle=True, fill=fill_values
    )
    print(loader.report())
    with torch.inference_mode():
        unpacked_loss = compute_unpacked_loss(model, dataset)
        packed_loss = compute_packed_loss(model, loader)
        unmasked_loss = compute_packed_loss(model, loader, isolate_segments=False)
    print(f"\nSummed loss: {unpacked_loss:.3f} unpacked, and {packed_loss:.3f} packed.")
    print(f"Packed without the attention mask and the positions: {unmasked_loss:.3f}.")
    relative_difference = abs(packed_loss / unpacked_loss - 1)
    report_target("relative difference of the summed loss", relative_difference, maximum=1e-5)


if __name__ == "__main__":
    main()
