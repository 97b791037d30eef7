"""Tests of the validation of `ReadOptions`."""

import pytest

from cfdebias import InputError
from cfdebias.io import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


def test_read_options_rejects_unknown_encoding():
    with pytest.raises(InputError, match="--encoding ansi is not a known text encoding"):
        ReadOptions(encoding="ansi")
