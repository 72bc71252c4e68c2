"""Run the code blocks of docs/examples.md, each example in a folder of its own."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from bigfkc.cli.main import commands

PAGE = Path(__file__).parent.parent / "docs" / "examples.md"
EXAMPLES = dict(part.split("\n", 1) for part in PAGE.read_text(encoding="utf-8").split("\n## ")[1:])


@pytest.mark.parametrize("title", EXAMPLES)
def test_the_example_runs_and_prints_the_answer_that_is_shown(title, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", EXAMPLES[title], re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        if language == "text":
            assert capsys.readouterr().out == code
            continue
        for line in code.splitlines():
            done = CliRunner().invoke(commands, shlex.split(line)[1:])
            assert done.exit_code == 0, done.output
