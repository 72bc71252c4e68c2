"""The commands in deploy/, run here on loopback and in a temporary folder."""

import configparser
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

import bigfkc
from tests.support import ROOT, blobs, free_ports, running, wait_for

DEPLOY = ROOT / "deploy"
SLURM_SCRIPT = ["bash", DEPLOY / "slurm.sh", "job.toml"]
SLURM = {"SLURM_CPUS_PER_TASK": "1", "SLURM_JOB_ID": "7", "SCHEDULER_HOST": "127.0.0.1"}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events").mkdir()
    events = pd.DataFrame(blobs(800)[0]).add_prefix("x").assign(id=[f"event {row}" for row in range(800)])
    events[:500].to_parquet(tmp_path / "events" / "first.parquet", index=False)
    bigfkc.cluster(tmp_path / "events", tmp_path / "clusters.zarr", 4)
    events[500:].to_parquet(tmp_path / "events" / "second.parquet", index=False)
    (port,) = free_ports(1)
    replacements = {
        "/opt/bigfkc/bin/": "",
        "bigfkc-scheduler:": "127.0.0.1:",
        "scheduler:": "127.0.0.1:",
        "8786": str(port),
        **dict.fromkeys(
            ["/data/", "s3://example-bucket/", "/etc/bigfkc/", "/var/lib/bigfkc/"], f"{tmp_path}/"
        ),
    }

    def moved(text):
        for old, new in replacements.items():
            text = text.replace(old, new)
        return text

    (tmp_path / "job.toml").write_text(moved((DEPLOY / "job.toml").read_text()))
    return moved


def finished(folder):
    (export,) = (folder / "labels").iterdir()
    return pd.read_parquet(export).id.nunique() == 800


def stand_in(folder, **programs):
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)


def run_on_cluster(moved, scheduler, worker, job, address):
    quiet, loopback = {"stderr": subprocess.DEVNULL}, ["--host", "127.0.0.1"]
    with (
        running(*map(moved, scheduler), *loopback, **quiet),
        running(*map(moved, worker), *loopback, "--dashboard-address", "127.0.0.1:0", "--no-nanny", **quiet),
    ):
        environment = {**os.environ, "DASK_SCHEDULER_ADDRESS": moved(address)}
        subprocess.run(list(map(moved, job)), env=environment, check=True, timeout=240)


def test_the_compose_services_run_the_job(tmp_path, here):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    lines = [
        services[name]["entrypoint"] + services[name]["command"] for name in ("scheduler", "worker", "job")
    ]
    run_on_cluster(here, *lines, services["job"]["environment"]["DASK_SCHEDULER_ADDRESS"])
    assert finished(tmp_path)


def test_the_kubernetes_pods_run_the_job_and_retry_only_what_may_pass(tmp_path, here):
    files, cron, scheduler, _, worker, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    job = cron["spec"]["jobTemplate"]
    pods = [owner["spec"]["template"]["spec"]["containers"][0] for owner in (scheduler, worker, job)]
    (tmp_path / "job.toml").write_text(here(files["data"]["job.toml"]))
    run_on_cluster(here, *(pod["command"] for pod in pods), pods[2]["env"][0]["value"])
    assert finished(tmp_path)
    fatal = job["spec"]["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]
    assert fatal == [e.exit_status for e in (bigfkc.BigfkcError, bigfkc.InputError, bigfkc.DriftError)]


def test_the_systemd_service_runs_the_job(tmp_path, here):
    unit = configparser.ConfigParser()
    unit.read(DEPLOY / "bigfkc.service")
    subprocess.run(shlex.split(here(unit["Service"]["ExecStart"])), check=True, timeout=240)
    assert finished(tmp_path)
    metrics = (tmp_path / "bigfkc.prom").read_text().replace(f'{{file="{tmp_path}/bigfkc.prom"}}', "")
    assert "bigfkc_exit_status 0" in metrics and "bigfkc_rows_added 300" in metrics


@pytest.mark.skipif(not shutil.which("openssl"), reason="the Slurm script needs openssl")
def test_the_slurm_script_runs_the_job_over_tls(tmp_path, here):
    stand_in(tmp_path, srun='[ "$2" = --cpus-per-task=1 ] || exit; shift 2; exec "$@" --host 127.0.0.1')
    subprocess.run(SLURM_SCRIPT, env=os.environ | SLURM, stderr=subprocess.DEVNULL, check=True, timeout=240)
    assert finished(tmp_path)
    assert not list(tmp_path.glob(".bigfkc-dask.*"))


@pytest.mark.parametrize(("stop", "asked"), [(signal.SIGUSR1, "requeue 7\n"), (signal.SIGTERM, "")])
def test_the_slurm_script_requeues_at_its_time_limit_but_not_when_cancelled(tmp_path, here, stop, asked):
    """The driver is a stand-in that cannot finish before the signal comes."""
    driver = "trap 'exit 75' TERM; touch asked; while :; do sleep 0.05; done"
    stand_in(tmp_path, bigfkc=driver, scontrol='echo "$@" > asked', srun="", dask="", openssl="")
    with running(*SLURM_SCRIPT, env=os.environ | SLURM) as script:
        wait_for((tmp_path / "asked").exists)
        script.send_signal(stop)
        assert script.wait(30) == 75
    assert (tmp_path / "asked").read_text() == asked
