"""Run the code blocks of docs/examples.md."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from bigfkc.cli.main import commands

PAGE = Path(__file__).parent.parent / "docs" / "examples.md"
EXAMPLES = dict(part.split("\n", 1) for part in PAGE.read_text(encoding="utf-8").split("\n## ")[1:])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A reader runs all the examples in one folder."""
    return tmp_path_factory.mktemp("examples")


@pytest.mark.parametrize("title", EXAMPLES)
def test_the_example_runs_and_prints_the_answer_that_is_shown(title, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names, printed = {}, ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", EXAMPLES[title], re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        if language == "text":
            assert set(code.splitlines()) <= set(printed.replace(f"{folder}/", "").splitlines()), printed
            continue
        for line in code.splitlines():
            done = CliRunner().invoke(commands, shlex.split(line)[1:])
            assert done.exit_code == 0, done.output
            printed += done.stdout
