"""Caching of model outputs, in memory and on disk, so that no text is scored twice."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError
from cfdebias.core.progress import ProgressCallback, show_progress_bar
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.core.storage import compute_file_sha256, validate_format_version

CACHE_FORMAT = "cfdebias cache"
CACHE_FORMAT_VERSION = 1

RawOutput = Any  # a model's output for one row, as a JSON value
OutputBatch = tuple[Sequence[int], Sequence[RawOutput]]  # indices of input rows, and their outputs


class PredictionCache:
    """The outputs of one model in an append-only file, which other models may also use.

    The file stores a hash in place of each text. Each line is appended in a single write, so a
    killed process can corrupt only the last line. Loading skips a corrupt line, and a line for
    which the model read a file that has since changed.

    Args:
        path: The cache file, or a directory in which to use `answers.jsonl`.
        identity: The model's `ModelBackend.identity`.

    Attributes:
        outputs: The model's cached outputs, by `compute_key`.

    Raises:
        InputError: If the file is not writable, or is not a cache file of a supported version.
    """

    def __init__(self, path: Path, identity: str) -> None:
        self.path = path / "answers.jsonl" if path.is_dir() else path
        self.model_hash = _hash_text(identity)
        self.outputs: dict[str, RawOutput] = {}
        try:
            # Check for write access now, before any costly model call.
            self._append_line("")
        except OSError as error:
            raise InputError(
                f"Cannot write the cache file {path}: {error.strerror}. "
                "Pass a writable path to --cache."
            ) from error
        self._load_outputs()

    def compute_key(self, texts: TextRow) -> str:
        """Hash the `texts` of one row together with the model's identity."""
        return _hash_text(json.dumps([self.model_hash, *texts]))

    def add_outputs(
        self, outputs: Mapping[TextRow, RawOutput], files_read: Mapping[str, str]
    ) -> None:
        """Append outputs to the cache file as one line.

        Args:
            outputs: The model's output for each row.
            files_read: The SHA-256 digest, by path, of each file that the outputs depend on.
        """
        entries = {self.compute_key(row): output for row, output in outputs.items()}
        self.outputs |= entries
        self._append_line(f"\n{self.model_hash} {json.dumps([files_read, entries])}")

    def clear(self) -> None:
        """Discard the loaded outputs and delete the cache file."""
        self.outputs.clear()
        self.path.unlink(missing_ok=True)

    def _append_line(self, line: str) -> None:
        """Append `line` in one unbuffered write, after the header if the file is empty."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            if not file.tell():
                header = {"format": CACHE_FORMAT, "format_version": CACHE_FORMAT_VERSION}
                line = json.dumps(header) + line
            file.write(line.encode())

    def _load_outputs(self) -> None:
        prefix = f"{self.model_hash} ".encode()
        hash_file = cache(compute_file_sha256)
        with self.path.open("rb") as file:
            self._validate_header(file.readline(1000))
            for line in file:
                if line.startswith(prefix):
                    with suppress(ValueError, OSError):
                        files_read, entries = json.loads(line.removeprefix(prefix))
                        if files_read == {path: hash_file(path) for path in files_read}:
                            self.outputs |= entries

    def _validate_header(self, line: bytes) -> None:
        header = None
        with suppress(ValueError):
            # Two commands that start simultaneously both write a header, so decode only the first.
            header = json.JSONDecoder().raw_decode(line.decode())[0]
        if not isinstance(header, dict) or header.get("format") != CACHE_FORMAT:
            raise InputError(
                f"{self.path} is not a cfdebias cache file. Pass a new file name to --cache."
            )
        validate_format_version(self.path, header.get("format_version"), CACHE_FORMAT_VERSION)


def _hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


class ModelBackend(ABC):
    """A loaded model that maps rows of text to raw outputs.

    Attributes:
        name: The model's name in messages and reports.
        classes: The class names, if the model declares them. Each output is then a list of logits.
        is_regression: Whether the output is one number per row, which can be compared between
            rows but predicts no class.
        files_read: The SHA-256 digest, by path, of each file that the model read during inference.
    """

    name: str
    classes: Sequence[str] = ()
    is_regression = False
    files_read: Mapping[str, str] = {}

    @abstractmethod
    def iter_outputs(
        self, texts: Sequence[TextRow], progress: ProgressCallback
    ) -> Iterator[OutputBatch]:
        """Run the model.

        Args:
            texts: The input rows, without duplicates.
            progress: Called with the number of newly completed rows.

        Yields:
            Indices into `texts` and the outputs for those rows, in any order, as they complete.
        """

    @abstractmethod
    def compute_identity(self) -> str:
        """Return a string that differs between any two models whose outputs can differ."""

    @cached_property
    def identity(self) -> str:
        """The result of `compute_identity`, computed once."""
        return self.compute_identity()

    def register_cached_outputs(self, outputs: Iterable[RawOutput]) -> None:  # noqa: B027
        """Inspect the cached `outputs`, if later outputs must have the same format."""

    def iter_fresh_outputs(self, texts: Sequence[TextRow]) -> Iterator[OutputBatch]:
        """Run the model again on `texts`, as `iter_outputs` does but without reporting progress."""
        return self.iter_outputs(texts, lambda _: None)

    def can_cache_outputs(self, outputs: Sequence[RawOutput]) -> bool:
        """Return whether `outputs` can be parsed. A failed call must not be stored on disk."""
        return True

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        """Return, for each row of `texts`, whether the model is known to truncate it."""
        return [False] * len(texts)

    def emit_warnings(self, *, is_partial: bool = False) -> None:  # noqa: B027
        """Warn of problems in the calls so far. `is_partial` means that more calls will follow."""


class CachingScorer(Scorer):
    """A scorer that runs its model once for each distinct row.

    Args:
        model: The model to run.
        cache: Stores the outputs across processes. With None, they are cached in memory only.

    Attributes:
        cached_outputs: The output for each row that has been requested in this process.
    """

    def __init__(self, model: ModelBackend, cache: PredictionCache | None = None) -> None:
        self.model = model
        self.cache = cache
        self.classes = model.classes
        self.cached_outputs: dict[TextRow, RawOutput] = {}
        if cache:
            model.register_cached_outputs(cache.outputs.values())

    def logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return np.array(self.get_outputs(texts), np.float64).reshape(len(texts), len(self.classes))

    def recompute_logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return np.array(self.recompute_outputs(texts), np.float64).reshape(-1, len(self.classes))

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        return self.model.is_truncated(texts)

    def get_outputs(
        self, texts: Sequence[TextRow], progress: ProgressCallback | None = None
    ) -> list[RawOutput]:
        """Return the output for each row, running the model only on uncached rows.

        Args:
            texts: The input rows, which may contain duplicates.
            progress: Updates the caller's progress bar, and counts all of `texts`, including
                cached rows. With None, this method shows a progress bar itself.

        Returns:
            One raw output for each row of `texts`, in order.
        """
        uncached_rows = self._find_uncached_texts(texts)
        if progress:
            progress(len(texts) - len(uncached_rows))
        with show_progress_bar("Running the model", len(uncached_rows)) as bar:
            if uncached_rows:
                for indices, outputs in self.model.iter_outputs(
                    uncached_rows, progress or bar.update
                ):
                    self._store_outputs([uncached_rows[index] for index in indices], outputs)
        return [self.cached_outputs[row] for row in texts]

    def recompute_outputs(self, texts: Sequence[TextRow]) -> list[RawOutput]:
        """Run the model again on every row of `texts`, without reading or updating the cache."""
        output_by_index: dict[int, RawOutput] = {}
        if texts:
            for indices, outputs in self.model.iter_fresh_outputs(texts):
                output_by_index |= zip(indices, outputs, strict=True)
        self.call_count += len(texts)
        return [output_by_index[index] for index in range(len(texts))]

    def _find_uncached_texts(self, texts: Sequence[TextRow]) -> list[TextRow]:
        """Load the disk cache's outputs for `texts`, and return the distinct rows without one."""
        new_rows = [row for row in dict.fromkeys(texts) if row not in self.cached_outputs]
        if not (self.cache and self.cache.outputs):
            return new_rows
        for row in new_rows:
            if (key := self.cache.compute_key(row)) in self.cache.outputs:
                self.cached_outputs[row] = self.cache.outputs[key]
                # A hit counts as a call, so that a call budget ends where it would without a cache.
                self.call_count += 1
        return [row for row in new_rows if row not in self.cached_outputs]

    def _store_outputs(self, texts: Sequence[TextRow], outputs: Sequence[RawOutput]) -> None:
        output_by_row = dict(zip(texts, outputs, strict=True))
        self.cached_outputs |= output_by_row
        self.call_count += len(output_by_row)
        if self.cache and self.model.can_cache_outputs(outputs):
            self.cache.add_outputs(
                {row: output for row, output in output_by_row.items() if output is not None},
                self.model.files_read,
            )
