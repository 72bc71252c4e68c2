"""The signatures, their documentation and the reference keep step with the options."""

import inspect
import re
import runpy

import pytest

import bigfkc
from bigfkc.options import EditOptions, ExportOptions, Options, PredictOptions, SampleOptions, UpdateOptions
from tests.support import ROOT

JOBS = {"cluster": Options, "predict": PredictOptions, "update": UpdateOptions, "export": ExportOptions}
JOBS |= {"edit": EditOptions, "sample": SampleOptions}
ESTIMATORS = ["FuzzyKernelClustering", "RseKFCM", "RseRFCMK", "SpKFCM", "SpRFCMK", "OKFCM"]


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


@pytest.mark.parametrize("name", [*JOBS, *ESTIMATORS])
def test_every_parameter_is_documented(name):
    thing = getattr(bigfkc, name)
    assert set(inspect.signature(thing).parameters) <= set(re.findall(r"^(\w+)\n {4}\S", thing.__doc__, re.M))


def test_the_reference_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_api.py")
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run `python docs/generate_api.py`"
