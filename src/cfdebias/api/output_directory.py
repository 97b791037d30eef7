"""Validation and locking of the output directory of `train` and `repair`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cfdebias.core import storage
from cfdebias.core.errors import InputError, WorseError


def validate_output_directory(
    output_directory: Path, source_model: str | None, record_filename: str, record_format: str
) -> None:
    """Check that `output_directory` can be written, and replaced without losing a user's files.

    An existing directory may be replaced only if its record lists every file in it.

    Args:
        output_directory: The resolved path of the new model. Its parent is created if missing.
        source_model: The name or directory of the input model, which is never replaced, or None.
        record_filename: The JSON record that lists the output files, such as "repair.json".
        record_format: The format name that the record must declare.

    Raises:
        InputError: If the path is the working directory, `source_model` or a file, or if it
            contains a file that the record does not list.
        OSError: If the parent directory is not writable.
    """
    is_source = source_model and output_directory == Path(source_model).resolve()
    if output_directory == Path.cwd() or is_source:
        raise InputError(
            f"{output_directory} is in use as the working directory or the input model, and "
            "would be replaced. Pass a new directory to -o."
        )
    storage.recover_interrupted_writes(output_directory)
    if output_directory.exists():
        if not output_directory.is_dir():
            raise InputError(f"{output_directory} is a file. Pass a directory to -o.")
        unlisted_files = set(os.listdir(output_directory))
        with suppress(InputError):
            record_path = output_directory / record_filename
            record = storage.read_versioned_json(record_path, record_format, 1)
            unlisted_files -= set(record.get("files", []))
        if unlisted_files:
            raise InputError(
                f"{output_directory} contains {min(unlisted_files)}, which would be lost. Pass a "
                "new directory to -o."
            )
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # Test for write access now rather than after training.
    tempfile.TemporaryFile(dir=output_directory.parent).close()


@contextmanager
def lock_work_directory(output_directory: Path, suffix: str) -> Iterator[Path]:
    """Lock a hidden directory for checkpoints, so that one command at a time writes an output.

    The directory is removed on success and on `WorseError`. After any other failure it is kept if
    it contains something to resume from.

    Args:
        output_directory: The directory that the command will finally write.
        suffix: The last part of the hidden directory's name, such as "training".

    Yields:
        The directory `.<name>.<suffix>` next to `output_directory`.

    Raises:
        InputError: If another command holds the lock, or the body raises `OSError`.
    """
    work_directory = output_directory.with_name(f".{output_directory.name}.{suffix}")
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(storage.create_file_lock(work_directory / "lock", wait=False))
        except TimeoutError:
            raise InputError(
                f"Another command is writing {output_directory}. Wait for it to finish, or pass "
                "another directory to -o."
            ) from None
        is_finished = False
        try:
            yield work_directory
            is_finished = True
        except WorseError:
            is_finished = True
            raise
        except OSError as error:
            raise InputError(
                f"Cannot write {output_directory}: {error.strerror or error}. Nothing was "
                "replaced. Fix the cause and run the same command to resume from its last "
                "checkpoint."
            ) from error
        finally:
            if is_finished or all(path.stem == "lock" for path in work_directory.iterdir()):
                storage.remove_path(work_directory)
