"""Tests of `fetch_dataset` against a mock HTTP server on loopback and local Parquet files."""

import gzip
import hashlib
import io
import json
import threading
import zipfile
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cfdebias import InputError
from cfdebias.core.storage import compute_fingerprint
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets.download import RetryPolicy, fetch_dataset
from cfdebias.datasets.sources import DATASET_SOURCES, HubSource, UrlSource
from cfdebias.io import read_dataset
from tests.helpers.data import NLI_CLASSES, generate_nli_rows

ROWS = generate_nli_rows(20)
BODY = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
BODY_SHA256 = hashlib.sha256(BODY).hexdigest()
FM2_ROW = {"text": "c", "label": "REFUTES", "gold_evidence": [{"text": "A."}, {"text": "B."}]}
FAST_RETRY_POLICY = RetryPolicy(max_attempts=3, initial_delay=0.01, timeout=0.5)
TRANSIENT_FAULTS = ["429", "500", "truncated", "timeout"]
PERMANENT_FAULTS = ["404", "html", "wrong_checksum"]


def build_zip_archive():
    """Return a zip archive whose only member has a path outside the extraction directory."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("../../escaped.jsonl", BODY)
    return buffer.getvalue()


class FaultInjectingHandler(BaseHTTPRequestHandler):
    """Serves `/<scenario>/<count>/<file>`: the scenario for `count` requests, and then `BODY`."""

    def do_GET(self):
        _, scenario, max_request_count, _ = self.path.split("/")
        self.server.request_counts[scenario] += 1
        if self.server.request_counts[scenario] > int(max_request_count):
            scenario = "ok"
        body = self.server.body_by_scenario.get(scenario, BODY)
        self.send_response(int(scenario) if scenario.isdigit() else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if scenario in ("truncated", "timeout") else body)
        if scenario == "timeout":
            self.server.shutdown_event.wait(5)

    def log_message(self, *_):
        pass


class MockDownloadServer(ThreadingHTTPServer):
    """A loopback server that counts the requests for each scenario."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FaultInjectingHandler)
        self.request_counts = Counter()
        self.shutdown_event = threading.Event()
        self.body_by_scenario = {
            "html": b"<!DOCTYPE html><p>Gone",
            "wrong_checksum": BODY.replace(b"the", b"THE"),
            "zip": build_zip_archive(),
        }

    def build_url(self, scenario, max_request_count=99, file_name="a.jsonl"):
        return f"http://127.0.0.1:{self.server_port}/{scenario}/{max_request_count}/{file_name}"


@pytest.fixture
def server():
    with MockDownloadServer() as mock_server:
        threading.Thread(target=mock_server.serve_forever, args=(0.01,), daemon=True).start()
        yield mock_server
        mock_server.shutdown_event.set()
        mock_server.shutdown()


@pytest.fixture
def hub_repository_factory(tmp_path, monkeypatch):
    """A function that saves splits as a local Hub repository, and returns its path."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def create_repository(classes=None, **rows_by_split):
        for split, rows in rows_by_split.items():
            hub_dataset = datasets.Dataset.from_list(rows)
            if classes:
                hub_dataset = hub_dataset.cast_column("label", datasets.ClassLabel(names=classes))
            hub_dataset.to_parquet(tmp_path / "repo" / "data" / f"{split}-00000-of-00001.parquet")
        return str(tmp_path / "repo")

    return create_repository


def fetch_sources(cache_directory, *sources, task_name="mnli"):
    task = BUILT_IN_TASKS[task_name]
    return fetch_dataset(sources, task, "hans", cache_directory, FAST_RETRY_POLICY)


def serve_dev_matched(server, monkeypatch, body, row_count):
    """Make `body` on `server` the only source of MNLI's `dev_matched` split."""
    server.body_by_scenario["dataset"] = body
    source = UrlSource(server.build_url("dataset"), row_count)
    monkeypatch.setitem(DATASET_SOURCES, ("mnli", "dev_matched"), (source,))


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_fetch_dataset_retries_transient_fault(server, tmp_path, fault):
    source = UrlSource(server.build_url(fault, max_request_count=2), 20, BODY_SHA256)
    dataset, provenance = fetch_sources(tmp_path, source)
    assert len(dataset) == 20
    assert provenance["file_sha256"] == BODY_SHA256
    assert server.request_counts[fault] == 3


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS + PERMANENT_FAULTS)
def test_fetch_dataset_falls_back_to_next_source(server, tmp_path, fault):
    _, provenance = fetch_sources(
        tmp_path,
        UrlSource(server.build_url(fault), 20, BODY_SHA256),
        UrlSource(server.build_url("ok"), 20, BODY_SHA256),
    )
    assert provenance["source"] == server.build_url("ok")
    assert server.request_counts[fault] == (3 if fault in TRANSIENT_FAULTS else 1)


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS + PERMANENT_FAULTS)
def test_fetch_dataset_failure_suggests_manual_download_and_leaves_no_file(server, tmp_path, fault):
    with pytest.raises(InputError, match=r"DIR/mnli/hans\.jsonl.*data_dir=DIR"):
        fetch_sources(tmp_path, UrlSource(server.build_url(fault), 20, BODY_SHA256))
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("scenario", "row_count", "message"), [("html", 20, "web page"), ("ok", 21, "20 rows, not 21")]
)
def test_fetch_dataset_validates_file_without_checksum(
    server, tmp_path, scenario, row_count, message
):
    with pytest.raises(InputError, match=message):
        fetch_sources(tmp_path, UrlSource(server.build_url(scenario), row_count))


def test_fetch_dataset_caches_archive_and_prevents_path_traversal(server, tmp_path):
    source = UrlSource(server.build_url("zip"), 20, archive_member="../../escaped.jsonl")
    for _ in range(2):
        dataset, _ = fetch_sources(tmp_path / "a" / "b", source)
        assert len(dataset) == 20
    assert server.request_counts["zip"] == 1
    assert not list(tmp_path.rglob("escaped*"))


def test_fetch_dataset_aborts_at_size_limit(server, tmp_path, monkeypatch):
    monkeypatch.setattr("cfdebias.datasets.download.MAX_DECOMPRESSED_BYTES", 100)
    with pytest.raises(InputError, match="exceeds 100 bytes, far more than"):
        fetch_sources(tmp_path, UrlSource(server.build_url("ok"), 20))


def test_fetch_dataset_reuses_file_cached_by_first_release(server, tmp_path):
    url = server.build_url("404")
    (tmp_path / f"{compute_fingerprint(url, BODY_SHA256)}-a.jsonl").write_bytes(BODY)
    dataset, _ = fetch_sources(tmp_path, UrlSource(url, 20, BODY_SHA256))
    assert len(dataset) == 20
    assert server.request_counts == {}


def test_fetch_dataset_does_not_cache_file_with_wrong_row_count(server, tmp_path):
    server.body_by_scenario["one_row"] = BODY[: BODY.index(b"\n")]
    source = UrlSource(server.build_url("one_row", max_request_count=1), 20)
    with pytest.raises(InputError, match="1 rows, not 20"):
        fetch_sources(tmp_path, source)
    dataset, _ = fetch_sources(tmp_path, source)
    assert len(dataset) == 20


@pytest.mark.parametrize(
    ("task_name", "split", "body", "expected"),
    [
        (
            "mnli",
            "med",
            "index\tgenre\tsentence1\tsentence2\tgold_label\n"
            + "0\tup\ta\tb\tentailment\n1\tdown\tc\td\tneutral\n" * 6,
            {"first": "c", "second": "d", "label": "non-entailment", "subcase": "down"},
        ),
        (
            "mnli",
            "negated_mnli",
            "index\tText\tHypothesis\tgold_label\n" + "0\ta\tb”\tcontradiction\n" * 12,
            {"first": "a", "second": "b”", "label": "contradiction"},
        ),
        ("fever", "fm2", (json.dumps(FM2_ROW) + "\n") * 12, {"first": "A. B.", "label": "refutes"}),
    ],
    ids=["med", "negated_mnli", "fm2"],
)
def test_fetch_dataset_reads_published_formats_of_extra_test_sets(
    server, tmp_path, task_name, split, body, expected
):
    encoding = "cp1252" if split == "negated_mnli" else "utf-8"
    server.body_by_scenario["dataset"] = body.encode(encoding)
    (source,) = DATASET_SOURCES[task_name, split]
    url = server.build_url("dataset", file_name=source.location.rsplit("/", 1)[1])
    mock_source = replace(source, location=url, row_count=12, sha256=None)
    dataset, _ = fetch_sources(tmp_path, mock_source, task_name=task_name)
    assert dataset.pair_frame.iloc[-1][list(expected)].to_dict() == expected


def test_fetch_dataset_reads_hub_mnli_and_validates_row_count(hub_repository_factory, tmp_path):
    rows = [
        {
            "pairID": "1e",
            "premise": "a b",
            "premise_binary_parse": "( a b )",
            "hypothesis": "b",
            "label": label,
        }
        for label in (0, 2, -1)
    ]
    repository = hub_repository_factory(NLI_CLASSES, validation_matched=rows)
    dataset, _ = fetch_sources(tmp_path, HubSource(repository, "validation_matched", 3))
    assert dataset.pair_frame["label"].tolist() == ["entailment", "contradiction", ""]
    assert dataset.pair_frame["first_parse"][0] == "( a b )"
    with pytest.raises(InputError, match="3 rows, not 9,815"):
        fetch_sources(tmp_path, HubSource(repository, "validation_matched", 9815))


def test_fetch_dataset_concatenates_hub_qqp_splits(hub_repository_factory, tmp_path):
    row = {"question1": "a", "question2": "b", "label": 0, "idx": 0}
    repository = hub_repository_factory(
        ["not_duplicate", "duplicate"], train=[row], validation=[{**row, "label": 1}]
    )
    source = HubSource(repository, "train+validation", 2)
    dataset, _ = fetch_sources(tmp_path, source, task_name="qqp")
    assert dataset.pair_frame["label"].tolist() == ["not paraphrase", "paraphrase"]


def test_fetch_dataset_reads_hub_rte_as_binary(hub_repository_factory, tmp_path):
    rows = [{"sentence1": "a", "sentence2": "b", "label": index % 2} for index in range(12)]
    repository = hub_repository_factory(["entailment", "not_entailment"], validation=rows)
    dataset, _ = fetch_sources(tmp_path, HubSource(repository, "validation", 12))
    assert dataset.pair_frame["label"].tolist() == ["entailment", "non-entailment"] * 6


def test_fetch_dataset_filters_and_marks_fever_substitute(hub_repository_factory, tmp_path):
    sentence = ["Page", "3", "A sentence ."]
    rows = [
        {"claim": "c", "evidence": [sentence], "label": "SUPPORTS"},
        {"claim": "c", "evidence": [sentence, sentence], "label": "REFUTES"},
        {"claim": "c", "evidence": [sentence], "label": "NOT ENOUGH INFO"},
    ]
    source = HubSource(
        hub_repository_factory(test=rows),
        split="test",
        one_evidence_sentence=True,
        drop_label="not enough info",
        substitute=True,
    )
    dataset, provenance = fetch_sources(tmp_path, source, task_name="fever")
    assert dataset.get_texts() == [("A sentence .", "c")]
    assert provenance["substitute"] is True


def test_fetch_dataset_builds_stress_test_from_labeled_rows(server, tmp_path, monkeypatch):
    unlabeled_line = json.dumps({**ROWS[0], "id": "none", "label": "-"}).encode()
    serve_dev_matched(server, monkeypatch, BODY + unlabeled_line, 21)
    source = replace(DATASET_SOURCES["mnli", "stress_negation"][0], row_count=20)
    dataset, provenance = fetch_sources(tmp_path, source)
    actual = zip(dataset.first, dataset.second, dataset.get_column("label"), strict=True)
    expected = [
        (row["premise"], row["hypothesis"] + " and false is not true", row["label"]) for row in ROWS
    ]
    assert sorted(actual) == sorted(expected)
    assert provenance["source"] == f"built from dev_matched of {server.build_url('dataset')}"


@pytest.mark.parametrize("split", ["stress_negation", "stress_length"])
def test_fetch_dataset_stress_test_matches_independent_rebuild(
    real_data_directory, server, tmp_path, monkeypatch, split
):
    mnli_directory = real_data_directory / "data/mnli"
    body = gzip.decompress((mnli_directory / "dev_matched.jsonl.gz").read_bytes())
    serve_dev_matched(server, monkeypatch, body, 9815)
    actual, _ = fetch_sources(tmp_path, *DATASET_SOURCES["mnli", split])
    expected = read_dataset(mnli_directory / f"{split}.jsonl.gz", BUILT_IN_TASKS["mnli"])
    assert actual.get_column("label") == expected.get_column("label")
    mismatches = [
        (actual_row, expected_row)
        for actual_row, expected_row in zip(actual.get_texts(), expected.get_texts(), strict=True)
        if actual_row != expected_row
    ]
    assert mismatches == []
