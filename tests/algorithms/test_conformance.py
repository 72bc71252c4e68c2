import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import bigfkc
from bigfkc.algorithms.catalogue import CORES, build_core
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.algorithms.mkfcm import MKFCM
from bigfkc.options import Options
from bigfkc.testing import check_core
from tests.algorithms.cases import fit
from tests.support import ROOT, blobs

RELATIONAL = [kind(kernel="precomputed") for kind in CORES.values() if "precomputed" in kind.kernels]


@pytest.mark.parametrize(
    "core",
    [*(kind() for kind in CORES.values()), GraphFCM(), *RELATIONAL],
    ids=lambda core: f"{core.name}-{core.kernel_name}",
)
def test_every_core_conforms(core):
    check_core(core)


def test_the_suite_names_what_a_core_breaks():
    @dataclass(frozen=True)
    class Unweighted(MKFCM):
        def fit(self, problem, *, start, rng):
            return super().fit(replace(problem, weights=np.ones(len(problem.points))), start=start, rng=rng)

    with pytest.raises(AssertionError, match=r"fails 1 .*\n- weights_are_repeats"):
        check_core(Unweighted(), skip=["determinism"])  # a local class cannot be pickled


@pytest.mark.parametrize("name", ["knerf", "lsl", "fleck", "rfcmk", "fsc", "kifcm", "msv", "additive"])
def test_landmarks_cap_what_a_row_is_compared_with(name):
    x, y = blobs(300)
    model = fit(CORES[name](landmarks=40), x, 4)
    assert len(getattr(model, "centres", model).support) <= 40
    assert len(set(zip(y, model.memberships(x).argmax(axis=1), strict=True))) == 4


@pytest.mark.parametrize(
    ("options", "naming"),
    [
        ({"algorithm": "lsl", "kernel": "graph"}, "rbf, precomputed"),
        ({"algorithm": "mkfcm", "kernel": "precomputed"}, "knerf, lsl"),
        ({"algorithm": "fsc", "gamma": 1}, "Leave out --gamma."),
        ({"algorithm": "wkfca", "params": {"beta": 1}}, "beta"),
        ({"algorithm": "msv", "params": {"mu": 0.1}}, "nu"),
    ],
)
def test_a_core_refuses_what_it_cannot_use(options, naming):
    with pytest.raises(bigfkc.InputError, match=re.escape(naming)):
        build_core(Options.parse({"n_clusters": 2, **options}))


def test_the_documented_core_runs(tmp_path, monkeypatch):
    module, usage = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-core.md").read_text(), re.DOTALL)
    (tmp_path / "plain_fcm.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(usage, names)
    assert len(np.unique(names["result"].labels[:])) == 3


def test_the_manual_covers_every_core():
    manual = (ROOT / "docs/algorithms.md").read_text()
    assert [name for name in CORES if f"| `{name}` |" not in manual] == []
