import json
import os
import subprocess
import sys

import pytest
import zarr
from prometheus_client.parser import text_string_to_metric_families

import bigfkc
from bigfkc.cli.main import commands
from bigfkc.options import Options, flag
from tests.support import blobs, command, report_of, stored


@pytest.fixture
def source(tmp_path):
    return stored(tmp_path / "2030-01-02.zarr", blobs(600)[0])


def metrics(path):
    families = text_string_to_metric_families(path.read_text())
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("file") for sample in samples} == {str(path)}  # which tells two jobs apart
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_help_lists_every_option_and_loads_no_engine():
    script = "import sys, bigfkc.cli.main; print(sorted({'numpy', 'zarr', 'dask'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    text = command("cluster", "--help").stdout
    assert [name for name in Options.model_fields if flag(name) not in text] == []


@pytest.mark.parametrize(("kernel", "needed"), [("linear", ()), ("graph", ("scipy.linalg", "scipy.sparse"))])
def test_a_run_imports_only_what_it_uses(tmp_path, source, kernel, needed):
    heavy = {"dask", "distributed", "sklearn", "pandas", "pyarrow", "xarray", "h5py", "matplotlib", "rich"}
    heavy |= {"scipy.linalg", "scipy.sparse", "scipy.stats", "numba.np.arraymath"}
    for out in ("compiling", "cached"):
        line = ["cluster", source, tmp_path / out, "--kernel", kernel, "-k", 4, "--json"]
        done = command(*line, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert heavy & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} <= set(needed)


def test_a_run_speaks_json_and_info_repeats_it(tmp_path, source):
    more = ["--param", "starts=2", "--log-format", "json", "--metrics-file", tmp_path / "run.prom", "--json"]
    done = command("cluster", source, tmp_path / "out", "-k", 4, "--method", "okfcm", *more)
    report, lines = json.loads(done.stdout), [json.loads(line) for line in done.stderr.splitlines()]
    assert (report["status"], report["rows"], sum(report["cluster_sizes"])) == ("complete", 600, 600)
    assert {"phase": "labelling", "done": 1, "total": 1}.items() <= lines[-1].items()
    figures = metrics(tmp_path / "run.prom")
    assert (figures["bigfkc_exit_status",], figures["bigfkc_rows",]) == (0, 600)
    assert figures["bigfkc_cluster_rows", "2"] == report["cluster_sizes"][2]
    assert report_of("info", tmp_path / "out") == report
    assert "chose gamma" in command("info", tmp_path / "out").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-k", "three"], "--clusters"),
        (["-k", 3, "--param", "starts"], "NAME=VALUE"),
        (["-k", 3, "--kernal", "rbf"], "--kernel"),
        (["-k", 3, "--metrics-file", "absent/run.prom"], "--metrics-file"),
    ],
)
def test_a_mistake_exits_2_without_a_traceback(tmp_path, source, arguments, cause):
    done = command("cluster", source, "out", *arguments, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert not (tmp_path / "out").exists()


def test_credentials_in_a_url_are_refused_and_not_repeated(tmp_path, source):
    done = command("cluster", source, "s3://key:hunter2@bucket/out", "-k", 3, "--json")
    assert (done.returncode, "hunter2" in done.stdout + done.stderr) == (2, False)


def test_job_files_run_day_after_day(tmp_path, source):
    job = tmp_path / "job.toml"
    job.write_text('input = "{date}.zarr"\noutput = "out/{date}"\nn_clusters = 4\n[params]\nstarts = 1\n')
    assert report_of("run", job, "--date", "2030-01-02")["output"] == str(tmp_path / "out/2030-01-02")
    stored(tmp_path / "2030-01-03.zarr", blobs(300, seed=1)[0])
    job.write_text(
        'command = "update"\nresult = "out/{yesterday}"\ninput = "{date}.zarr"\noutput = "out/{date}"\n'
        'decay = 0.5\nmetrics_file = "job.prom"\n'
    )
    assert "moved by" in command("run", job, "--date", "2030-01-03").stdout
    assert bigfkc.open_result(tmp_path / "out/2030-01-03").model.summary.weights.sum() == pytest.approx(600)
    assert command("run", job, "--date", "2030-01-04").returncode == 2
    assert metrics(tmp_path / "job.prom")["bigfkc_exit_status",] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('input = "a"\noutput = "b"\nclusters = 3', "n_clusters"),
        ('input = "{day}"\noutput = "b"', "{date}"),
        ('input = "a"', "no output"),
        ("input = a", "line 1"),
    ],
)
def test_a_faulty_job_file_is_explained(tmp_path, text, cause):
    (tmp_path / "job.toml").write_text(text)
    done = command("run", tmp_path / "job.toml")
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_a_job_fills_the_date_into_a_condition(tmp_path):
    rows = [f"{number},2030-01-{29 + number % 3}" for number in range(90)]
    (tmp_path / "rows.csv").write_text("\n".join(["x,day", *rows]))
    job = tmp_path / "job.toml"
    job.write_text('input = "rows.csv"\noutput = "out"\nn_clusters = 2\nwhere = ["day<={date}"]\n')
    assert sum(report_of("run", job, "--date", "2030-01-30")["cluster_sizes"]) == 60


def test_a_name_that_is_not_utf8_is_refused(tmp_path, source):
    result = bigfkc.cluster(source, tmp_path / "out", 4)
    done = command("edit", result.path, tmp_path / "named", "--name", os.fsdecode(b"0=caf\xe9"))
    assert (done.returncode, "UTF-8" in done.stderr) == (2, True)


def test_every_command_takes_quiet():
    options = {name: {option.name for option in each.params} for name, each in commands.commands.items()}
    assert [name for name in options if "quiet" not in options[name]] == []


def test_the_demo_finds_its_rings(tmp_path):
    report = report_of("demo", "--rows", 60_000, "--output", tmp_path / "out")
    assert report["n_clusters"] == 4
    assert report["adjusted_rand_index"] > 0.99


@pytest.mark.parametrize("kernel", ["linear", "graph"])
def test_a_local_run_imports_neither_dask_nor_another_formats_library(tmp_path, kernel):
    source, timed = stored(tmp_path / "x", blobs(300)[0]), os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = command("cluster", source, tmp_path / "out", "-k", 4, "--kernel", kernel, env=timed)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "zarr" in imported) == (0, True)
    assert not imported & {"dask", "distributed", "sklearn", "pandas", "pyarrow", "xarray", "h5py", "rich"}


def test_a_jobs_steps_are_checked_first_and_go_on_after_drift(tmp_path):
    source = stored(tmp_path / "x.zarr", blobs(1000)[0])
    bigfkc.cluster(source, tmp_path / "out.zarr", 4)
    zarr.open_array(source, mode="r+").append(blobs(500, clusters=5, seed=1)[0])
    steps = {
        "append": "fail_on_drift = true\nlearn = true\ngrow = true",
        "export": 'file = "labels/{date}.csv"',
        "sample": 'file = "sample.csv"\nn = 10',
        "describe": "",
        "report": 'file = "page.html"',
        "info": "",
    }
    text = 'result = "out.zarr"\nworkers = 1\n'
    text += "".join(f'[[step]]\ncommand = "{name}"\n{keys}\n' for name, keys in steps.items())
    job = tmp_path / "job.toml"
    job.write_text(text.replace("n = 10", "n = -1"))
    assert command("run", job).returncode == 2
    assert bigfkc.open_result(tmp_path / "out.zarr").report["rows"] == 1000

    job.write_text(text)
    done = command("run", job, "--date", "2030-01-31")
    assert done.returncode == 3, done.stderr
    assert "500 added" in done.stdout and "cluster 4, with" in done.stdout and "of its radius" in done.stdout
    assert "strategy = " not in done.stderr  # The fit's choices are not told again.
    assert (tmp_path / "labels" / "2030-01-31.csv").exists() and (tmp_path / "page.html").exists()
    assert [step.get("rows") for step in report_of("run", job)["steps"]] == [1500, 1500, 10, None, None, 1500]
