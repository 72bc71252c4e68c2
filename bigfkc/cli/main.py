"""The commands. The engine is imported inside each, so that `--help` is instant."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

import bigfkc
from bigfkc.cli import describe, describing
from bigfkc.cli.declared import flags_of
from bigfkc.cli.outcome import Outcome, Stopped, output_flags, stop_on_signals
from bigfkc.errors import InputError, TemporaryError
from bigfkc.options import EditOptions, ExportOptions, Options, PredictOptions, SampleOptions, UpdateOptions
from bigfkc.runtime.process import tune_own_process
from bigfkc.runtime.progress import Progress


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(bigfkc.__version__, prog_name="bigfkc")
def commands() -> None:
    """Fuzzy clusters of any shape in data larger than memory.

    Exit status: 0 done; 2 bad input or options; 3 drift, under --fail-on-drift; 75 temporary, so run
    again; 1 a bug.
    """


def _job(command: str, outcome: Outcome, arguments: dict[str, Any], progress: Progress) -> dict[str, Any]:
    outcome.check_metrics_file()
    done = getattr(bigfkc, command)(**arguments, **({} if command == "sample" else {"progress": progress}))
    return done if isinstance(done, dict) else done.report


def _run_job(command: str, flags: dict[str, Any]) -> None:
    outcome = Outcome.taken_from(flags)
    outcome.of(lambda progress: _job(command, outcome, flags, progress), describe.run)


@commands.command()
@click.argument("input")
@click.argument("output")
@flags_of(Options)
@click.option("--dry-run", is_flag=True, help="Print the plan: passes, memory, output size, estimated time.")
@output_flags
def cluster(**flags: Any) -> None:
    """Cluster the rows of INPUT into a result store at OUTPUT. Run it again to resume."""
    _run_job("cluster", flags)


@commands.command()
@click.argument("result")
@click.argument("input")
@click.argument("output")
@flags_of(PredictOptions)
@output_flags
def predict(**flags: Any) -> None:
    """Label the rows of INPUT with the model in RESULT."""
    _run_job("predict", flags)


@commands.command()
@click.argument("result")
@click.argument("input")
@click.argument("output")
@flags_of(UpdateOptions)
@output_flags
def update(**flags: Any) -> None:
    """Fold the rows of INPUT into the model in RESULT, and label them. Clusters keep their numbers."""
    _run_job("update", flags)


@commands.command()
@click.argument("result")
@click.argument("output")
@flags_of(EditOptions)
@output_flags
def edit(**flags: Any) -> None:
    """Merge, split, drop and name the clusters of RESULT, into a new result at OUTPUT. No input is read."""
    _run_job("edit", flags)


@commands.command()
@click.argument("job", type=click.Path(path_type=Path))
@click.option("--date", type=click.DateTime(["%Y-%m-%d"]), help="The day for {date}. Default: today in UTC.")
@output_flags
def run(job: Path, date: datetime | None, **flags: Any) -> None:
    """Run the job that a TOML file describes."""
    outcome = Outcome.taken_from(flags)

    def work(progress: Progress) -> dict[str, Any]:
        from bigfkc.jobs.job_file import JobFile

        described = JobFile.read(job, (date or datetime.now(UTC)).date())
        outcome.metrics_file = outcome.metrics_file or described.metrics_file
        return _job(described.command, outcome, described.arguments, progress)

    outcome.of(work, describe.run)


@commands.command()
@click.option("--rows", type=click.IntRange(100), default=12_000_000, show_default=True)
@click.option("--output", metavar="PATH", help="Where to write the result. Default: a new temporary folder.")
@output_flags
def demo(rows: int, output: str | None, **flags: Any) -> None:
    """Make a data set larger than the memory budget, cluster it, and print the score."""

    def work(progress: Progress) -> dict[str, Any]:
        from bigfkc.jobs.demo import demo

        return demo(rows, output, progress)

    Outcome.taken_from(flags).of(work, describe.demo)


@commands.command()
@click.argument("result")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def info(result: str, as_json: bool) -> None:
    """Show a result's status, options, automatic choices, cluster sizes and indices."""

    def work(progress: Progress) -> dict[str, Any]:
        from bigfkc.jobs.result import Result, read_header

        store, header = read_header(result)
        if header["status"] == "complete":
            return Result(store, header).report
        known = {key: header[key] for key in ("status", "command", "options")}
        return {"input": header["input"]["name"], "output": str(store.location), **known}

    Outcome(as_json).of(work, describe.info)


@commands.command()
@click.argument("result")
@click.argument("file")
@flags_of(ExportOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def export(**flags: Any) -> None:
    """Write a result's labels, memberships or other layers to a .parquet, .csv, .csv.gz or .tif FILE."""
    Outcome.taken_from(flags).of(lambda progress: bigfkc.export(**flags), describe.run)


@commands.command()
@click.argument("result")
@click.argument("file")
@flags_of(SampleOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def sample(**flags: Any) -> None:
    """Write a balanced, varied set of RESULT's rows to a .parquet, .csv or .csv.gz FILE."""
    _run_job("sample", flags)


commands.add_command(describing.report)
commands.add_command(describing.describe)


def main() -> None:
    tune_own_process()
    stop_on_signals()
    try:
        commands(prog_name="bigfkc")
    except (InputError, Stopped) as fault:  # while the command line was being parsed
        click.echo(f"error: {fault}", err=True)
        sys.exit(InputError.exit_status if isinstance(fault, InputError) else TemporaryError.exit_status)
