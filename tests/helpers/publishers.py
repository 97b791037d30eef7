"""A mock server on loopback for the Hugging Face Hub and the sites that host the paper's datasets.

It serves a few generated rows of each dataset in its published format, and a tiny model of the
right architecture under each of the paper's model names.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from cfdebias.datasets import demo
from tests.helpers.data import NLI_CLASSES, TINY_MODEL_CONFIG, build_demo_tokenizer

ROW_COUNT = 120
DEFAULT_COMMIT_SHA = "a" * 40
HUB_PATH_PATTERN = re.compile(
    r"/(?:api/(?:models|datasets)/|datasets/)?(?P<repo>[^/]+/[^/]+)"
    r"(?:/(?P<action>resolve|revision|tree|paths-info)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


def _encode_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _encode_tsv(rows):
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "".join("\t".join(map(str, cells)) + "\n" for cells in lines).encode()


def _generate_claims(split, evidence_column, label_column, **options):
    """Generate FEVER rows. Each claim names a person, so that spaCy finds an entity."""
    return [
        {
            "id": str(index),
            "claim": f"{row['second']} says Barack Obama",
            evidence_column: row["first"] + " says Barack Obama" * (index % 2),
            label_column: row["label"].upper(),
        }
        for index, row in enumerate(demo.generate_rows("fever", split, ROW_COUNT, **options))
    ]


def _generate_hub_mnli_rows(split):
    return [
        {
            "pairID": f"{index}e",
            "premise": row["first"],
            "premise_binary_parse": row["first_parse"],
            "hypothesis": row["second"],
            "label": NLI_CLASSES.index(row["label"]),
        }
        for index, row in enumerate(demo.generate_rows("mnli", split, ROW_COUNT))
    ]


def _generate_hub_qqp_rows(split):
    return [
        {
            "question1": row["first"],
            "question2": row["second"],
            "label": int(row["label"] == "paraphrase"),
            "idx": index,
        }
        for index, row in enumerate(demo.generate_rows("qqp", split, ROW_COUNT // 2))
    ]


def build_dataset_files():
    """Return the content of each downloadable file, by the last segment of its URL.

    To exercise the fallback sources, Quora's file is missing, and FEVER's training file is
    Dropbox's page for a deleted file.
    """
    hans_rows = [
        {
            "gold_label": row["label"],
            "sentence1_binary_parse": row["first_parse"],
            "sentence1": row["first"],
            "sentence2": row["second"],
            "pairID": f"ex{index}",
            "heuristic": row["heuristic"],
            "subcase": row["subcase"],
        }
        for index, row in enumerate(demo.generate_rows("mnli", "hans", ROW_COUNT, challenge=True))
    ]
    paws_rows = [
        {
            "id": index,
            "sentence1": f"{row['first']} café".encode(),
            "sentence2": f"{row['second']} café".encode(),
            "label": int(row["label"] == "paraphrase"),
        }
        for index, row in enumerate(demo.generate_rows("qqp", "paws", ROW_COUNT, challenge=True))
    ]
    fever_dev_rows = _generate_claims("dev", "evidence", "gold_label", challenge=True)
    symmetric_v1_rows = _generate_claims("v1", "evidence_sentence", "label", challenge=True)
    symmetric_v2_rows = _generate_claims("v2", "evidence", "gold_label", challenge=True)
    return {
        "heuristics_evaluation_set.txt": _encode_tsv(hans_rows),
        "fever.train.jsonl": b"<!DOCTYPE html><title>Dropbox - File Deleted</title>",
        "fever.dev.jsonl": _encode_jsonl(fever_dev_rows),
        "fever_symmetric_generated.jsonl": _encode_jsonl(symmetric_v1_rows),
        "fever_symmetric_test.jsonl": _encode_jsonl(symmetric_v2_rows),
        "dev_and_test.tsv": _encode_tsv(paws_rows),
    }


def _save_hub_dataset(directory, config_name, rows_by_split, classes=None):
    import datasets

    for split, rows in rows_by_split.items():
        hub_dataset = datasets.Dataset.from_list(rows)
        if classes:
            hub_dataset = hub_dataset.cast_column("label", datasets.ClassLabel(names=classes))
        hub_dataset.to_parquet(directory / config_name / f"{split}-00000-of-00001.parquet")
    data_files = [{"split": split, "path": f"{config_name}/{split}-*"} for split in rows_by_split]
    front_matter = {"configs": [{"config_name": config_name, "data_files": data_files}]}
    (directory / "README.md").write_text(f"---\n{json.dumps(front_matter)}\n---\n")


def save_hub_datasets(hub_directory):
    """Save mock repositories of MNLI, QQP and FEVER's substitute under `hub_directory`."""
    mnli_splits = {
        split: _generate_hub_mnli_rows(split)
        for split in ("train", "validation_matched", "validation_mismatched")
    }
    _save_hub_dataset(hub_directory / "nyu-mll/multi_nli", "default", mnli_splits, NLI_CLASSES)
    qqp_splits = {split: _generate_hub_qqp_rows(split) for split in ("train", "validation")}
    qqp_classes = ["not_duplicate", "duplicate"]
    _save_hub_dataset(hub_directory / "nyu-mll/glue", "qqp", qqp_splits, qqp_classes)
    fever_rows = [
        row | {"evidence": [["Page", "0", row["evidence"]]]}
        for row in _generate_claims("train", "evidence", "label")
    ]
    fever_directory = hub_directory / "copenlu/fever_gold_evidence"
    _save_hub_dataset(fever_directory, "default", {"train": fever_rows})


def save_hub_models(hub_directory):
    """Save a tiny model under `hub_directory` for each of the paper's model names.

    As on the Hub, BERT's classes are unnamed, and RoBERTa's and BART's are in reverse order.
    """
    import torch
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    torch.manual_seed(0)
    word_tokenizer = build_demo_tokenizer()
    byte_tokens = bytes_to_unicode().values()
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *byte_tokens]
    byte_tokenizer = transformers.RobertaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[]
    )
    common_options = {"vocab_size": len(tokens), "id2label": dict(enumerate(NLI_CLASSES[::-1]))}
    bert_config = transformers.BertConfig(
        **TINY_MODEL_CONFIG, vocab_size=len(word_tokenizer), num_labels=3
    )
    roberta_config = transformers.RobertaConfig(
        **TINY_MODEL_CONFIG, **common_options, type_vocab_size=1
    )
    bart_sizes = {
        f"{stack}_{option}": size
        for stack in ("encoder", "decoder")
        for option, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
    }
    bart_config = transformers.BartConfig(d_model=16, **bart_sizes, **common_options)
    build_classifier = transformers.AutoModelForSequenceClassification.from_config
    pretraining_model = transformers.BertForPreTraining(bert_config)
    for name, model, tokenizer in [
        ("google-bert/bert-base-uncased", pretraining_model, word_tokenizer),
        ("ishan/bert-base-uncased-mnli", build_classifier(bert_config), word_tokenizer),
        ("FacebookAI/roberta-large-mnli", build_classifier(roberta_config), byte_tokenizer),
        ("facebook/bart-large-mnli", build_classifier(bart_config), byte_tokenizer),
    ]:
        model.save_pretrained(hub_directory / name)
        tokenizer.save_pretrained(hub_directory / name)


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serves the dataset files under `/sites/`, and the Hub's API on all other paths."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = HUB_PATH_PATTERN.fullmatch(path)
        revision = match["revision"] if match else None
        self.commit_sha = revision if revision and len(revision) == 40 else DEFAULT_COMMIT_SHA
        if path.startswith("/sites/"):
            body = self.server.files.get(path.rpartition("/")[2])
        elif match and (directory := self.server.hub_directory / match["repo"]).is_dir():
            body = self._build_hub_response(
                directory, match["repo"], match["action"], match["file"]
            )
        else:
            body = None
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", self.commit_sha)
        self.send_header("X-Error-Code", "EntryNotFound" if body is None else "")
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET  # noqa: N815

    def _build_hub_response(self, directory, repository_id, action, file):
        """Return the response body for `action` on the repository in `directory`, or None."""

        def describe_path(path):
            kind = "directory" if path.is_dir() else "file"
            name = str(path.relative_to(directory))
            return {"type": kind, "path": name, "size": path.stat().st_size, "oid": name}

        if action == "resolve":
            return (directory / file).read_bytes() if (directory / file).is_file() else None
        if action == "tree":
            pattern = "**/*" if "recursive=true" in self.path.lower() else "*"
            response = list(map(describe_path, (directory / file).glob(pattern)))
        elif action == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            paths = [directory / name for name in form["paths"]]
            response = [describe_path(path) for path in paths if path.exists()]
        else:
            siblings = [
                {"rfilename": describe_path(path)["path"]}
                for path in directory.rglob("*")
                if path.is_file()
            ]
            response = {"id": repository_id, "sha": self.commit_sha, "siblings": siblings}
        return json.dumps(response).encode()

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_hub_server(directory):
    """Run the mock server, with its repositories and the Hub cache under `directory`.

    Yields:
        The server. Its `environment` holds the variables that route all HTTP requests of a process
        to it.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.hub_directory = directory / "published"
        server.files = build_dataset_files()
        server.url = f"http://127.0.0.1:{server.server_port}"
        save_hub_datasets(server.hub_directory)
        save_hub_models(server.hub_directory)
        proxies = {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": ""}
        server.environment = {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(directory / "cache"),
            "HF_HUB_CACHE": str(directory / "cache/hub"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def rewrite_task_sources(server, task_file):
    """Replace the URLs, row counts and checksums in `task_file` with those of `server`'s files."""

    def rewrite_source(source_match):
        text = re.sub(r"row_count = [\d_]+", f"row_count = {ROW_COUNT}", source_match[0])
        if url_match := re.search(r'url = "https?://(.*/([^?"]*))', text):
            digest = hashlib.sha256(server.files.get(url_match[2], b"")).hexdigest()
            text = re.sub(r'sha256 = "\w+"', f'sha256 = "{digest}"', text)
            text = text.replace(url_match[0], f'url = "{server.url}/sites/{url_match[1]}')
        return text

    source_pattern = r"\[\[sources\..*\n(.+\n)+"
    task_file.write_text(re.sub(source_pattern, rewrite_source, task_file.read_text()))
