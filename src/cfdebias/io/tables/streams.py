"""Multi-pass reading of a possibly compressed file, with limits on line length and size."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from pathlib import Path
from typing import IO, Any, TextIO

from cfdebias.core.errors import InputError

MAX_LINE_BYTES = 64 * 2**20
MAX_DECOMPRESSED_BYTES = 2 * 2**30
# The maximum ratio of gzip. bzip2 and xz can expand a kilobyte to a gigabyte.
MAX_COMPRESSION_RATIO = 1032
BLOCK_BYTES = 2**20
PRINTABLE_ASCII = b"\t\n\r" + bytes(range(32, 127))
# Matches the UTF-8 byte order mark, or the header of a logits file, which is always UTF-8.
UTF8_PREFIX_PATTERN = re.compile(rb"\xef\xbb\xbf|(id,)?pair_key_v")


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(stream, compression="zstd"))


def _open_zip(stream: IO[bytes]) -> IO[bytes]:
    """Open the only file in the zip archive `stream`."""
    archive = zipfile.ZipFile(stream)
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and "__MACOSX" not in member.filename
    ]
    if len(members) != 1 or members[0].flag_bits & 1:  # Bit 0 marks an encrypted member.
        names = ", ".join(member.filename for member in members[:5])
        raise OSError(f"it is a zip archive with a password or several files ({names}). Extract it")
    return archive.open(members[0])


DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
    ".npz": _open_zip,
}


class MultiPassFile:
    """A file that is opened once and read in several passes.

    All passes use one file descriptor, so each call of `open_binary` or `open_text` rewinds the
    file and invalidates the previous stream.

    Args:
        path: Path of the file. Its suffix selects the decompressor.
        handle: The open, unbuffered file.
        encoding: Text encoding. None means UTF-8.
    """

    def __init__(self, path: Path, handle: IO[bytes], encoding: str | None) -> None:
        self.path = path
        self.handle = handle
        self.encoding = encoding or "utf-8"
        self.decompressor = DECOMPRESSORS.get(path.suffix.lower())
        # The suffix of the decompressed content: .csv for rows.csv.gz.
        self.suffix = Path(path.stem if self.decompressor else path).suffix.lower()

    def open_binary(self) -> IO[bytes]:
        """Start a pass over the decompressed bytes."""
        stream = io.BufferedReader(io.FileIO(self.handle.fileno(), closefd=False))
        stream.seek(0)
        return self.decompressor(stream) if self.decompressor else stream

    def open_text(self) -> TextIO:
        """Start a pass over the decoded text, skipping any byte order mark."""
        stream = io.TextIOWrapper(self.open_binary(), self.encoding)
        if stream.read(1) == "\ufeff":
            return stream
        return io.TextIOWrapper(self.open_binary(), self.encoding)

    def scan_content(self, *, has_lines: bool) -> None:
        """Check the size limits before parsing, set `has_quotes`, and detect UTF-8 content.

        Args:
            has_lines: Whether the format is line-based, so that `MAX_LINE_BYTES` applies.

        Raises:
            InputError: If a line or the decompressed content exceeds its limit.
        """
        compressed_size = self.path.stat().st_size
        content_size = line_size = 0
        is_ascii = True
        self.has_quotes = False
        stream = self.open_binary()
        while block := stream.read(BLOCK_BYTES):
            content_size += len(block)
            line_size = 0 if b"\n" in block or b"\r" in block else line_size + len(block)
            if has_lines and line_size > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.path} has a line of more than {MAX_LINE_BYTES // 2**20} MiB. "
                    "Check that it is a table with one row per line."
                )
            if self.decompressor:
                check_decompressed_size(self.path, content_size, compressed_size)
            self.has_quotes |= b'"' in block
            is_ascii = is_ascii and not block.translate(None, PRINTABLE_ASCII)
        # --encoding applies to all input files, but must not corrupt a UTF-8 file of scores when
        # only the rows have another encoding.
        if is_ascii or UTF8_PREFIX_PATTERN.match(self.open_binary().read(20)):
            self.encoding = "utf-8"


def check_decompressed_size(path: Path, size: int, compressed_size: int | None = None) -> None:
    """Guard against a decompression bomb.

    Args:
        path: The compressed file, for the message.
        size: Decompressed size in bytes.
        compressed_size: Size on disk in bytes. None skips the check of the compression ratio.

    Raises:
        InputError: If `size` exceeds `MAX_DECOMPRESSED_BYTES`, or if it exceeds both
            `MAX_LINE_BYTES` and `MAX_COMPRESSION_RATIO` times `compressed_size`.
    """
    if size > MAX_DECOMPRESSED_BYTES:
        limit = f"{MAX_DECOMPRESSED_BYTES / 2**30:g} GiB"
    elif compressed_size and size > max(MAX_LINE_BYTES, MAX_COMPRESSION_RATIO * compressed_size):
        limit = f"{MAX_COMPRESSION_RATIO:,} times its size"
    else:
        return
    raise InputError(
        f"{path} decompresses to more than {limit}, the limit for compressed files. If it is valid "
        "data, save it as uncompressed CSV or JSONL."
    )
