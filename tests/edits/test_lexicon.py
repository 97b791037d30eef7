"""Reading and validation of custom word list files."""

import unicodedata
from random import Random

import pytest

from cfdebias import InputError
from cfdebias.edits.registry import resolve_edit


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("café\nbar\n\n", "utf-8"),
        ("\ufeff# places\r\ncafé; bar\r\n", "utf-8"),
        ('"café", "bar"\n', "utf-8"),
        ("'café'\n“bar”\n", "utf-8"),
        (unicodedata.normalize("NFD", "café\tbar"), "utf-8"),
        ("café,bar", "cp1252"),
        ("café,bar", "utf-16"),
    ],
)
def test_custom_word_list_supports_separators_quotes_and_encodings(tmp_path, content, encoding):
    path = tmp_path / "list.txt"
    path.write_text(content, encoding=encoding)
    edit = resolve_edit(str(path), encoding=None if encoding == "utf-8" else encoding)
    assert edit.families == [["café", "bar"]]
    assert edit.sample_change((unicodedata.normalize("NFD", "A Café."),), Random(0)).after == (
        "A Bar.",
    )
    assert not edit.can_change_row(("The cafés at bar.com barely open.",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"caf\xe9,bar", "--encoding"),
        (b"cat", "two or more"),
        (b"cat,Cat", "once"),
        (b"cat,?", "two"),
    ],
)
def test_custom_word_list_rejects_invalid_content(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        resolve_edit(str(tmp_path / "list.txt"))
