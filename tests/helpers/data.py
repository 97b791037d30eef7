"""Small datasets, logits and models that several test files use."""

import json
from pathlib import Path

import numpy as np

from cfdebias.datasets import demo

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
NLI_CLASSES = ["entailment", "neutral", "contradiction"]
TINY_MODEL_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "initializer_range": 0.3,  # large enough for every layer to affect the output
}


def generate_nli_rows(row_count=200, split="dev", **options):
    """Generate demo MNLI rows with ids and without parses. `options` go to `generate_rows`."""
    rows = demo.generate_rows("mnli", split, row_count, **options)
    return [
        {"id": f"p{index}", "premise": row.pop("first"), "hypothesis": row.pop("second"), **row}
        for index, row in enumerate(rows)
        if row.pop("first_parse")
    ]


def generate_logits(rows, gold_margin=2.0, seed=0, classes=NLI_CLASSES):
    """Generate standard normal logits for `rows`, with `gold_margin` added to the gold class."""
    gold_mask = np.array([[row["label"] == name for name in classes] for row in rows])
    noise = np.random.default_rng(seed).normal(size=gold_mask.shape)
    return (noise + gold_margin * gold_mask).round(4)


def write_jsonl(path, rows):
    """Write `rows` as JSON Lines, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_logits(path, logits, classes=NLI_CLASSES):
    """Write `logits` as CSV with `classes` as the header, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, logits, delimiter=",", header=",".join(classes), comments="")
    return path


def build_demo_tokenizer():
    """Build a word-level tokenizer for the vocabulary of the demo corpus."""
    from cfdebias.models.random_init import build_word_tokenizer

    return build_word_tokenizer(demo.build_vocabulary())


def save_classifier(directory, classes, seed=0):
    """Save a tiny, randomly initialized BERT classifier for `classes`, and return `directory`."""
    import torch
    import transformers

    torch.manual_seed(seed)
    tokenizer = build_demo_tokenizer()
    config = transformers.BertConfig(
        **TINY_MODEL_CONFIG, vocab_size=len(tokenizer), id2label=dict(enumerate(classes))
    )
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def count_words_outside_tables(markdown):
    """Count the words of `markdown`, excluding its table rows."""
    return sum(len(line.split()) for line in markdown.splitlines() if not line.startswith("|"))
