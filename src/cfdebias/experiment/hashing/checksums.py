"""Checksums of the user's files, directories and code that an experiment reads.

The workflow records them while it computes its keys, and every job verifies them before and after
it runs. No output is therefore computed from one version of a source and stored under the key of
another.
"""

import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from cfdebias.core.errors import InputError
from cfdebias.core.plugins import is_import_path
from cfdebias.core.storage import (
    compute_file_sha256,
    compute_fingerprint,
    read_json,
    select_files,
    write_json,
)
from cfdebias.experiment.hashing.source_hash import ParsedCallable

RERUN_SUGGESTION = (
    "Run the same command again: it recomputes what depends on the change, and reuses the rest."
)
# Some file systems have timestamps this coarse, so a second write may leave them unchanged.
MTIME_RESOLUTION_SECONDS = 2


class SourceChecksums:
    """Computes and records checksums. A file is rehashed only when its `stat` result changes.

    Args:
        directory: Where `save` writes, and where file checksums are cached across processes.

    Attributes:
        checksums: The checksum of every source that has been requested, by path or import path.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.parse_callable = cache(ParsedCallable)
        self.checksums: dict[str, str] = {}
        self._cache_path = directory / "known.json"
        self._cached_checksums: dict[str, str] = {}
        with suppress(OSError, ValueError):
            self._cached_checksums = read_json(self._cache_path)

    def get_checksum(self, source: str | Path) -> str:
        """Return the checksum of `source`: a file, a model directory or `module:name`."""
        name = str(source)
        if name not in self.checksums:
            is_code = is_import_path(name) and not Path(name).exists()
            self.checksums[name] = (
                self.parse_callable(name).key if is_code else self._hash_path(Path(name))
            )
        return self.checksums[name]

    def _hash_path(self, path: Path) -> str:
        """Hash the file `path`, or a directory's visible files and its subdirectory `encoder`."""
        if path.is_dir():
            file_checksums = [
                (file.name, self._hash_path(file))
                for file in select_files(path.iterdir())
                if not file.name.startswith(".")
            ]
            encoder_path = path / "encoder"
            return compute_fingerprint(
                file_checksums, self._hash_path(encoder_path) if encoder_path.is_dir() else None
            )
        stat = path.stat()
        cache_key = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        if cache_key in self._cached_checksums:
            return self._cached_checksums[cache_key]
        is_cacheable = time.time() - stat.st_ctime > MTIME_RESOLUTION_SECONDS
        checksum = compute_file_sha256(path)
        if is_cacheable:
            self._cached_checksums[cache_key] = checksum
            with suppress(OSError):
                write_json(self._cache_path, self._cached_checksums)
        return checksum

    def save(self) -> Path:
        """Write `checksums` to a JSON file that is named by its hash, and return the path."""
        path = self.directory / f"{compute_fingerprint(self.checksums)}.json"
        if not path.exists():
            write_json(path, self.checksums)
        return path


def verify_source_checksums(path: Path) -> None:
    """Verify that no source has changed since the workflow computed its keys.

    Args:
        path: The file written by `SourceChecksums.save`.

    Raises:
        InputError: If a source has changed or can no longer be read.
    """
    current_checksums = SourceChecksums(path.parent)
    for source, expected_checksum in read_json(path).items():
        # These errors mean that the source was deleted, or is partly edited and does not parse.
        with suppress(OSError, InputError):
            if current_checksums.get_checksum(source) == expected_checksum:
                continue
        raise InputError(f"{source} changed while the workflow was running. {RERUN_SUGGESTION}")
