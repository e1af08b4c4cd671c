"""What a command loads, and what it says when an option needs more."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from whicharm.cli.main import COMMANDS, main

LOADED = """
import sys
from whicharm.cli.main import main
try:
    main(sys.argv[1:])
except SystemExit as ended:
    print(ended.code, *sorted({"scipy", "flask", "sqlalchemy"} & set(sys.modules)))
"""


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["--help"], "0"),
        (["keys", "--help"], "0"),
        (["keys"], "1"),
        (["experiments", "list"], "1"),
        (["plan", "--help"], "0 scipy"),
    ],
)
def test_light_commands_load_no_scipy_flask_or_sqlalchemy(tmp_path, arguments, printed):
    result = subprocess.run(
        [sys.executable, "-c", LOADED, *arguments], cwd=tmp_path, env={}, capture_output=True, text=True
    )
    assert result.stdout.splitlines()[-1] == printed


@pytest.mark.parametrize("name", COMMANDS)
def test_each_listed_command_exists(name):
    assert f"{name} [OPTIONS]" in CliRunner().invoke(main, [name, "--help"]).output


def test_a_plot_without_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = CliRunner().invoke(main, ["simulate", "--rates", "0.1,0.2", "--plot", f"{tmp_path}/a.png"])
    assert result.exit_code == 1 and "[plot]" in result.output


@pytest.mark.parametrize(
    ("encoding", "printed"),
    [("cp1251", "always:новый"), ("base64", "takes a text encoding"), ("utf-8", "not in one encoding")],
)
def test_a_file_in_another_encoding_is_read_once_it_is_named(tmp_path, encoding, printed):
    file = tmp_path / "log.csv"
    file.write_text("variant,reward,probability\n" + "новый,1,0.5\nстарый,0,0.5\n" * 200, "cp1251")
    options = ["--encoding", encoding, "--policy", "always:новый"]
    result = CliRunner().invoke(main, ["evaluate", str(file), *options])
    assert printed in result.output and result.exit_code == (encoding != "cp1251")
