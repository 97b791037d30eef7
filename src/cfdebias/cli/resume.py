"""The resume cache, which stores a model's outputs so that an interrupted command can resume."""

import os
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cfdebias.core.errors import UndecidedError, WorseError
from cfdebias.core.storage import compute_fingerprint

# The age at which the cache of a command that was never resumed is deleted.
RESUME_CACHE_TTL_SECONDS = 7 * 24 * 3600


def get_resume_cache_path(args: Namespace) -> Path:
    """Return the cache file for the working directory, `args.command` and `args.rows_path`."""
    from platformdirs import user_cache_path

    cache_key = compute_fingerprint(os.getcwd(), args.command, args.rows_path)
    return user_cache_path("cfdebias") / "unfinished" / f"{cache_key}.jsonl"


@contextmanager
def manage_resume_cache(args: Namespace) -> Iterator[None]:
    """Delete the resume cache of `args` after success or a verdict, and keep it after a failure."""
    try:
        yield
    except (UndecidedError, WorseError):
        _delete_resume_caches(args)
        raise
    _delete_resume_caches(args)


def _delete_resume_caches(args: Namespace) -> None:
    """Delete the resume cache of `args`, and the expired caches of other commands."""
    if not hasattr(args, "cache"):  # the command runs no model
        return
    current_path = get_resume_cache_path(args)
    expiry_time = time.time() - RESUME_CACHE_TTL_SECONDS
    for path in current_path.parent.glob("*.jsonl"):
        with suppress(OSError):  # a concurrent command may have deleted the file
            if path == current_path or path.stat().st_mtime < expiry_time:
                path.unlink()
