"""Downloading and validation of a dataset, with retries and fallback to later sources."""

import io
import logging
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pooch
import requests
import tenacity

from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError, summarize_error
from cfdebias.core.storage import compute_file_sha256, compute_fingerprint, create_file_lock
from cfdebias.core.tasks import Task, normalize_name
from cfdebias.datasets.preprocessing import build_stress_test
from cfdebias.datasets.sources import (
    DATASET_SOURCES,
    DatasetSource,
    HubSource,
    StressTestSource,
    UrlSource,
)
from cfdebias.io import MAX_DECOMPRESSED_BYTES, ReadOptions, check_decompressed_size, read_dataset

logger = logging.getLogger(__name__)

FetchResult = tuple[TextDataset, dict[str, Any]]  # a dataset and its provenance


@dataclass(frozen=True)
class RetryPolicy:
    """The retry settings of an HTTP download.

    Attributes:
        max_attempts: The maximum number of attempts per source.
        initial_delay: Seconds before the first retry. The delay doubles with each attempt.
        timeout: Seconds without any data, after which an attempt fails.
    """

    max_attempts: int = 4
    initial_delay: float = 2.0
    timeout: float = 30.0


DEFAULT_RETRY_POLICY = RetryPolicy()


def fetch_dataset(
    sources: Sequence[DatasetSource],
    task: Task,
    split: str,
    cache_directory: Path,
    retry_policy: RetryPolicy = DEFAULT_RETRY_POLICY,
) -> FetchResult:
    """Fetch a dataset from the first source that succeeds.

    Args:
        sources: The sources to try, in order.
        task: The task that defines the columns and labels.
        split: The split name, for the error message.
        cache_directory: The directory in which files from a `UrlSource` are cached.
        retry_policy: The retry settings for a `UrlSource`.

    Returns:
        The dataset and its provenance: the `source`, and either the `file_sha256` of a download
        or the `revision` and `substitute` flag of a Hub dataset.

    Raises:
        InputError: If every source fails. The message lists the cause for each source.
    """
    failures = []
    for source in sources:
        logger.info("Trying %s", source.location)
        try:
            if isinstance(source, StressTestSource):
                return _build_from_split(source, task, cache_directory, retry_policy)
            if isinstance(source, HubSource):
                return _fetch_from_hub(source, task)
            return _fetch_from_url(source, task, cache_directory, retry_policy)
        except (InputError, requests.RequestException, zipfile.BadZipFile) as error:
            # Only the workflow downloads datasets.
            cause = summarize_error(getattr(error, "workflow_message", error))
            failures.append(f"\n  {source.location}: {cause}")
            logger.info("Failed: %s", cause)
    raise InputError(
        f"Cannot download {task.name}/{split} from any source:{''.join(failures)}\n"
        f"Download the file manually, save it as DIR/{task.name}/{split}.jsonl (or .tsv, .csv, "
        ".parquet), and pass --config data_dir=DIR."
    )


def _validate_row_count(row_count: int, source: DatasetSource) -> None:
    if source.row_count is not None and row_count != source.row_count:
        raise InputError(f"the dataset has {row_count:,} rows, not {source.row_count:,}")


def _build_from_split(
    source: StressTestSource, task: Task, cache_directory: Path, retry_policy: RetryPolicy
) -> FetchResult:
    """Fetch the split that `source` is derived from, and build the stress test from it."""
    base_split = source.location
    base_dataset, provenance = fetch_dataset(
        DATASET_SOURCES[task.name, base_split], task, base_split, cache_directory, retry_policy
    )
    dataset = build_stress_test(base_dataset, source.text_column, source.clause)
    _validate_row_count(len(dataset), source)
    return dataset, {**provenance, "source": f"built from {base_split} of {provenance['source']}"}


def _read_source_data(data: Any, source: UrlSource | HubSource, task: Task) -> TextDataset:
    """Read `data`, which is a path or a Hub dataset, with the options of `source`."""
    read_options = ReadOptions(
        gold_labels=source.gold_labels, extra_columns=source.subcase, encoding=source.encoding
    )
    dataset = read_dataset(data, task, read_options)
    for column in source.subcase:
        table = dataset.table.rename(columns={f":{normalize_name(column)}": "subcase"})
        dataset = replace(dataset, columns=table)
    return dataset


def _fetch_from_hub(source: HubSource, task: Task) -> FetchResult:
    import datasets

    try:
        hub_dataset = datasets.load_dataset(
            source.location, source.config, split=source.split, revision=source.revision
        )
    except Exception as error:  # `datasets` has already retried, and raises many exception types
        raise InputError(summarize_error(error)) from error
    _validate_row_count(len(hub_dataset), source)
    if source.one_evidence_sentence:
        hub_dataset = hub_dataset.select(
            [index for index, evidence in enumerate(hub_dataset["evidence"]) if len(evidence) == 1]
        )
    dataset = _read_source_data(hub_dataset, source, task)
    if source.drop_label:
        dataset = dataset.select_rows(
            np.flatnonzero(dataset.pair_frame["label"] != source.drop_label)
        )
    return dataset, {
        "source": source.location,
        "revision": source.revision,
        "substitute": source.substitute,
    }


def _fetch_from_url(
    source: UrlSource, task: Task, cache_directory: Path, retry_policy: RetryPolicy
) -> FetchResult:
    file_name = PurePosixPath(urlsplit(source.location).path).name
    path = cache_directory / f"{compute_fingerprint(source.location, source.sha256)}-{file_name}"
    with create_file_lock(Path(f"{path}.lock")):  # three splits use the same MNLI archive
        _download_file(source, path, retry_policy)
        try:
            read_file = _read_archive_member if source.archive_member else _read_source_data
            dataset = read_file(path, source, task)
            _validate_row_count(len(dataset), source)
        except (InputError, zipfile.BadZipFile):
            path.unlink()  # otherwise every later run would reuse the invalid file
            raise
        return dataset, {
            "source": source.location,
            "file_sha256": source.sha256 or compute_file_sha256(path),
        }


def _read_archive_member(path: Path, source: UrlSource, task: Task) -> TextDataset:
    """Read `source.archive_member` from the zip archive at `path`."""
    with (
        zipfile.ZipFile(path) as archive,
        tempfile.TemporaryDirectory(dir=path.parent) as directory,
    ):
        if source.archive_member not in archive.namelist():
            raise InputError(f"the archive has no member {source.archive_member}")
        check_decompressed_size(path, archive.getinfo(source.archive_member).file_size)
        # The name is fixed, so that a path in the archive cannot cause a path traversal.
        extracted_path = Path(directory, "member.jsonl")
        with archive.open(source.archive_member) as member, extracted_path.open("wb") as file:
            shutil.copyfileobj(member, file)
        return _read_source_data(extracted_path, source, task)


def _is_transient_error(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, requests.RequestException)


class _ValidatingDownloadFile(io.FileIO):
    """An output file that aborts its download if the content is HTML or exceeds the size limit."""

    def write(self, chunk: Any) -> int:
        if not self.tell() and chunk.lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise InputError("the server returned a web page instead of the file")
        if self.tell() + len(chunk) > MAX_DECOMPRESSED_BYTES:
            raise InputError(
                f"the response exceeds {MAX_DECOMPRESSED_BYTES:,} bytes, far more than any "
                "built-in dataset"
            )
        return super().write(chunk)


def _download_file(source: UrlSource, path: Path, retry_policy: RetryPolicy) -> None:
    """Download `source` to `path` and verify its checksum, unless it is already cached."""
    http_downloader = pooch.HTTPDownloader(timeout=retry_policy.timeout, chunk_size=2**20)

    # Pooch's built-in retries would also repeat permanent errors, such as a 404 or a wrong file.
    @tenacity.retry(
        stop=tenacity.stop_after_attempt(retry_policy.max_attempts),
        wait=tenacity.wait_exponential(multiplier=retry_policy.initial_delay),
        retry=tenacity.retry_if_exception(_is_transient_error),
        reraise=True,
    )
    def download_with_retries(url: str, temporary_path: str, _: Any) -> None:
        with _ValidatingDownloadFile(temporary_path, "w") as file:
            http_downloader(url, file, None)

    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(
            source.location, source.sha256, path.name, path.parent, downloader=download_with_retries
        )
    except ValueError as error:
        raise InputError(summarize_error(error)) from error
