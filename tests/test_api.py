"""The signatures, their documentation and the reference keep step with the options."""

import doctest
import inspect
import re
import runpy
from functools import cached_property

import pytest
from click.testing import CliRunner
from numpydoc.validate import validate

import bigfkc
from bigfkc.cli.main import commands
from bigfkc.options import (
    AppendOptions,
    CompareOptions,
    DedupeOptions,
    EditOptions,
    ExportOptions,
    Options,
    PredictOptions,
    SampleOptions,
    UpdateOptions,
    flag,
)
from tests.support import ROOT

JOBS = {"cluster": Options, "predict": PredictOptions, "update": UpdateOptions, "export": ExportOptions}
JOBS |= {"edit": EditOptions, "sample": SampleOptions, "append": AppendOptions}
JOBS |= {"dedupe": DedupeOptions, "compare": CompareOptions}
PUBLIC = [name for name in bigfkc.__all__ if name != "__version__"]
WITH_EXAMPLES = [
    name for name in PUBLIC if name not in ("Core", "BigfkcError", "DriftError", "TemporaryError")
]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_has_a_typed_keyword_for_each_option_and_no_default_of_its_own(name):
    parameters = inspect.signature(getattr(bigfkc, name)).parameters
    assert set(JOBS[name].model_fields) <= set(parameters)
    assert set(parameters) - set(JOBS[name].model_fields) <= {
        *("result", "input", "output", "file"),
        *("algorithm", "dry_run", "progress"),
    }
    for option in JOBS[name].model_fields:
        assert parameters[option].annotation is not inspect.Parameter.empty
        assert parameters[option].default in (None, False)


def public_paths():
    """Every public name, and the public members of each class."""
    for name in PUBLIC:
        yield f"bigfkc.{name}"
        thing = getattr(bigfkc, name)
        own_classes = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("bigfkc")]
        for member, value in (item for base in own_classes for item in vars(base).items()):
            is_method = inspect.isfunction(value) and value.__module__.startswith("bigfkc")
            if not member.startswith("_") and (is_method or isinstance(value, property | cached_property)):
                yield f"bigfkc.{name}.{member}"
    yield "bigfkc.testing.check_core"


@pytest.mark.parametrize("path", dict.fromkeys(public_paths()))
def test_a_public_docstring_is_valid_numpydoc(path):
    # Allowed: a summary on the first line, with no second paragraph and no See Also.
    allowed = {"GL01", "GL02", "SS06", "ES01", "SA01"}
    if path.removeprefix("bigfkc.") not in WITH_EXAMPLES:
        allowed.add("EX01")
    if path == "bigfkc.Result":  # users never call its constructor
        allowed.add("PR01")
    assert [error for error in validate(path)["errors"] if error[0] not in allowed] == []


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(getattr(bigfkc, name).__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_the_help_groups_the_options_with_the_common_ones_first():
    common, *groups = CliRunner().invoke(commands, ["cluster", "--help"]).output.split("\n\n")[2:]
    assert "--clusters" in common and "--memory" in common and common.count("\n  -") <= 10
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", "\n".join([common, *groups]), re.M)
    assert len(listed) == len(set(listed)) and {flag(name) for name in Options.model_fields} <= set(listed)


def test_the_reference_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_api.py")
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run `python docs/generate_api.py`"
