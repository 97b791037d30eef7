"""The shared command-line helpers: the example in `--help`, and suggested commands."""

import pytest

from cfdebias.cli import main
from cfdebias.cli.options import format_shell_command
from cfdebias.cli.parser import build_parser


@pytest.mark.parametrize(
    "command", ["audit", "predict", "fit", "apply", "evaluate", "workflow", "report"]
)
def test_help_includes_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"example:\n  cfdebias {command} " in capsys.readouterr().out


def test_format_shell_command_does_not_overwrite_audited_debiaser():
    args = build_parser().parse_args(["audit", "rows.csv", "--model", "debiaser-2.json"])
    assert format_shell_command(args, "fit", output="debiaser.json").endswith("-o debiaser-3.json")
