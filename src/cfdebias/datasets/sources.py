"""The download sources of the built-in datasets, parsed from the tasks' TOML files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cfdebias.core.task_metadata import BUILT_IN_METADATA, get_task_metadata


@dataclass(frozen=True, kw_only=True)
class _BaseSource:
    """The read options of a downloaded dataset.

    Attributes:
        gold_labels: The value of `--gold-labels`, for a binary dataset whose label names do not
            show that it is binary.
        subcase: The column, if any, that categorizes the rows of a challenge set.
        encoding: The text encoding, or None for UTF-8.
    """

    gold_labels: tuple[str, ...] | None = None
    subcase: tuple[str, ...] = ()
    encoding: str | None = None


@dataclass(frozen=True)
class UrlSource(_BaseSource):
    """A file that is downloaded over HTTP.

    Attributes:
        location: The URL.
        row_count: The expected number of rows.
        sha256: The expected digest of the file, or None to skip the check.
        archive_member: The path of the dataset inside the file, if the file is a zip archive.
    """

    location: str
    row_count: int
    sha256: str | None = None
    archive_member: str | None = None


@dataclass(frozen=True)
class HubSource(_BaseSource):
    """A dataset on the Hugging Face Hub.

    Attributes:
        location: The repository id.
        split: The split expression for `datasets.load_dataset`.
        row_count: The expected number of rows before filtering, or None to skip the check.
        revision: The pinned revision, or None for the default branch.
        config: The configuration name, if the repository has several.
        one_evidence_sentence: Whether to retain only rows with exactly one evidence sentence.
            FEVER's substitute needs this filter and `drop_label`.
        drop_label: A label whose rows are removed.
        substitute: Whether this dataset is a substitute for the paper's data, and not a copy of it.
    """

    location: str
    split: str
    row_count: int | None = None
    revision: str | None = None
    config: str | None = None
    one_evidence_sentence: bool = False
    drop_label: str | None = None
    substitute: bool = False


@dataclass(frozen=True)
class StressTestSource:
    """A dataset that is built from another split by adding a tautology to one text of each row.

    Attributes:
        location: The name of the other split.
        row_count: The expected number of rows.
        text_column: The text to modify, `"first"` or `"second"`.
        clause: The tautology.
    """

    location: str
    row_count: int
    text_column: str
    clause: str


DatasetSource = UrlSource | HubSource | StressTestSource
# In a task's TOML file, the key that holds the location determines the type of the source.
SOURCE_TYPE_BY_KEY: dict[str, type[DatasetSource]] = {
    "url": UrlSource,
    "hub": HubSource,
    "made_from": StressTestSource,
}


def _parse_source(entry: Mapping[str, Any]) -> DatasetSource:
    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()
    }
    (location_key,) = SOURCE_TYPE_BY_KEY.keys() & arguments.keys()
    return SOURCE_TYPE_BY_KEY[location_key](arguments.pop(location_key), **arguments)


DATASET_SOURCES = {
    (task_name, split): tuple(map(_parse_source, entries))
    for task_name, metadata in BUILT_IN_METADATA.items()
    for split, entries in metadata.sources.items()
}


def has_published_row_count(task_name: str, split: str, row_count: int) -> bool:
    """Return whether a published edition of `split` of `task_name` has `row_count` rows."""
    row_counts = [source.row_count for source in DATASET_SOURCES.get((task_name, split), ())]
    return row_count in (*row_counts, get_task_metadata(task_name).alternate_row_counts.get(split))
