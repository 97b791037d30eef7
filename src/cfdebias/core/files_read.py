"""The files of the working folder that a user's code reads while it is called, such as a prompt."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from cfdebias.core.code_identity import is_library
from cfdebias.core.storage import compute_file_sha256

_watching: list[list[Any]] = []  # for each call in progress, the arguments of each `open`


class FilesRead:
    """The SHA-256 digests of the files that are read inside `watch`, by relative path."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.written: set[str] = set()  # a log or a counter is no part of a model

    @contextmanager
    def watch(self) -> Iterator[None]:
        _listen()
        opened: list[Any] = []
        _watching.append(opened)
        try:
            yield
        finally:
            _watching.pop()
        for opened_path, _, flags in opened:
            path = os.path.relpath(os.fsdecode(opened_path))
            if flags & (os.O_WRONLY | os.O_RDWR):
                self.written.add(path)
                self.digests.pop(path, None)
            elif path not in self.written | self.digests.keys() and _is_the_users(path):
                self.digests[path] = compute_file_sha256(path)


def _is_the_users(path: str) -> bool:
    """Not outside the folder, hidden as .env is, compiled or installed."""
    is_apart = any(part.startswith((".", "__pycache__")) for part in Path(path).parts)
    return not is_apart and not is_library(path) and os.path.isfile(path)


@cache
def _listen() -> None:
    """Once, since Python cannot remove a hook."""

    def note(event: str, arguments: Any) -> None:
        if _watching and event == "open" and arguments[0] and not isinstance(arguments[0], int):
            _watching[-1].append(arguments)

    sys.addaudithook(note)
