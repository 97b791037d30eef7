"""File utilities: atomic writes, locks, versioned JSON and checksums."""

import errno
import hashlib
import json
import os
import platform
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfdebias.core.errors import InputError, summarize_error

if TYPE_CHECKING:
    from filelock import BaseFileLock

PathLike = str | os.PathLike[str]

LEASE_SECONDS = 60.0
# What `write_atomically` puts before the name of its target, in a temporary or backup path.
TEMPORARY_PREFIX_PATTERN = r"\.(partial|replaced)-\w+-\d+-\w+-"


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Create or replace the file or directory at `path` atomically.

    Yields:
        A temporary path at which the block creates a file or a directory. It is renamed to `path`
        if the block succeeds, and deleted otherwise. For a pipe or a device, which a rename would
        destroy, `path` itself is yielded.
    """
    target = Path(path)
    if target.exists() and not (target.is_file() or target.is_dir()):
        yield target
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    recover_interrupted_writes(target)
    suffix = f"{_compute_host_id()}-{os.getpid()}-{uuid.uuid4().hex[:4]}-{target.name}"
    temporary_path = target.with_name(f".partial-{suffix}")
    backup_path = target.with_name(f".replaced-{suffix}")
    try:
        yield temporary_path
        for file in temporary_path.rglob("*") if temporary_path.is_dir() else [temporary_path]:
            _apply_umask(file)
            _fsync_file(file)
        if temporary_path.is_dir() and target.is_dir():
            target.rename(backup_path)  # a rename cannot overwrite a non-empty directory
        os.replace(temporary_path, target)
    except Exception as error:
        # safetensors and tokenizers report a full disk as a Rust error message, not as an OSError.
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            error_code = int(match[1])
            raise OSError(error_code, os.strerror(error_code), str(target)) from error
        raise
    finally:
        _restore_or_remove_backup(backup_path, target)
        remove_path(temporary_path)


def recover_interrupted_writes(target: Path) -> None:
    """Clean up after processes on this host that were killed in `write_atomically(target)`.

    Their temporary files are deleted. Their backup is restored if `target` is missing, and
    deleted otherwise.
    """
    pattern = re.compile(
        rf"\.(partial|replaced)-{_compute_host_id()}-(\d+)-\w+-{re.escape(target.name)}"
    )
    with suppress(OSError):  # another process may be cleaning up concurrently
        for match in filter(None, map(pattern.fullmatch, os.listdir(target.parent))):
            if _is_process_running(int(match[2])):
                continue
            stale_path = target.with_name(match[0])
            if match[1] == "replaced":
                _restore_or_remove_backup(stale_path, target)
            else:
                remove_path(stale_path)


def _compute_host_id() -> str:
    return compute_fingerprint(platform.node())[:6]


def _is_process_running(process_id: int) -> bool:
    """Check `process_id` with signal 0. Windows has no such signal, so there return True."""
    try:
        if os.name == "posix":
            os.kill(process_id, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def _restore_or_remove_backup(backup_path: Path, target: Path) -> None:
    if target.exists():
        remove_path(backup_path)
    elif backup_path.exists():
        backup_path.rename(target)


def _apply_umask(path: Path) -> None:
    """Set the mode of `path` from the umask, if it is a safetensors file."""
    # safetensors 0.8 writes files that no other account can read (safetensors#782).
    if path.suffix == ".safetensors":
        umask = os.umask(0o077)
        os.umask(umask)
        with suppress(OSError):  # some file systems do not support modes
            path.chmod(0o666 & ~umask)


def _fsync_file(path: Path) -> None:
    """Flush `path` to disk, so that a power failure cannot leave the renamed file empty."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def create_file_lock(path: Path, *, wait: bool = True) -> "BaseFileLock":
    """Create an inter-process lock that is released if its holder is killed.

    Some cluster file systems do not support flock. filelock would then fall back to a marker file
    that no other host ever removes. On those, the holder renews a lease instead, and another
    process acquires the lock once the lease expires.

    Args:
        path: The lock file.
        wait: Whether acquiring blocks indefinitely. If False, it raises `filelock.Timeout` when a
            running process holds the lock.

    Returns:
        The lock, not yet acquired.
    """
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    if _has_flock(path.parent):
        return filelock.FileLock(path, timeout=-1 if wait else 0)
    return filelock.SoftFileLease(
        path.with_suffix(".lease"),
        lease_duration=LEASE_SECONDS,
        timeout=-1 if wait else 1.5 * LEASE_SECONDS,
    )


def _has_flock(directory: Path) -> bool:
    """Return whether the file system of `directory` supports flock."""
    import fcntl

    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def write_text(path: PathLike, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: PathLike, content: Any) -> None:
    """Write `content` to `path` atomically, as indented JSON. NaN and infinity are rejected."""
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    # Put each list of numbers on one line, for readability.
    text = re.sub(r"\[\n([-+\d.e,\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text)
    write_text(path, text + "\n")


def read_json(path: PathLike) -> Any:
    """Parse the JSON file at `path`."""
    return json.loads(Path(path).read_bytes())


def write_versioned_json(path: PathLike, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write `content` to `path` as JSON, with its `kind` and format `version` as the first keys."""
    write_json(path, {"format": f"cfdebias {kind}", "format_version": version, **content})


def read_versioned_json(path: PathLike, kind: str, max_version: int) -> dict[str, Any]:
    """Read a file that `write_versioned_json` wrote.

    Args:
        path: The JSON file.
        kind: The expected kind of file, such as `"bias model"`.
        max_version: The newest supported format version.

    Returns:
        The content, without the keys `format` and `format_version`.

    Raises:
        InputError: If the file is unreadable, is of another kind, or has an unsupported version.
    """
    try:
        content = read_json(path)
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a {kind} file: it is not JSON ({summarize_error(error)}). "
            "Check the path."
        ) from error
    if not isinstance(content, dict) or content.pop("format", None) != f"cfdebias {kind}":
        raise InputError(f"{path} is not a {kind} file written by cfdebias. Check the path.")
    validate_format_version(path, content.pop("format_version", None), max_version)
    return content


def validate_format_version(path: PathLike, version: object, max_version: int) -> None:
    """Raise an `InputError` for `path` unless `version` is an integer from 1 to `max_version`."""
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has no valid format_version. Restore or regenerate the file.")
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, from a newer cfdebias; this one reads up to "
            f"version {max_version}. Upgrade cfdebias."
        )


def select_files(paths: Iterable[Path]) -> list[Path]:
    """Select the files that the hash of a directory covers, in a reproducible order.

    Args:
        paths: Entries of the directory, in any order.

    Returns:
        The sorted `paths` that are regular files, or symbolic links to one.
    """
    return sorted(filter(Path.is_file, paths))


def compute_file_sha256(path: PathLike) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(*values: Any) -> str:
    """Hash the JSON-serializable `values` to 10 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]
