import os
import re
import subprocess
import sys
from pathlib import Path

import bigfkc
from tests.support import ROOT


def test_the_tutorial_runs_from_top_to_bottom(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S):
        if language == "python":
            exec(code, names)
        elif language == "text":
            assert set(code.splitlines()) <= set(capfd.readouterr().out.splitlines())
        else:
            subprocess.run(["sh", "-ec", code], check=True, timeout=300)
    sure, torn, far = (
        bigfkc.open_result("clusters.zarr").model.memberships([[0, 1], [0, 1.5], [40, 40]]).max(1)
    )
    assert sure > 0.95 > 0.7 > torn
    assert far < 0.4
    assert bigfkc.open_result("swept.zarr").report["n_clusters"] == 3
