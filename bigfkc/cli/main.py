"""The commands. The engine is imported inside each, so that `--help` is instant."""

import sys
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

import click

import bigfkc
from bigfkc.cli import summary
from bigfkc.cli.calls import CALLS
from bigfkc.cli.console import Console, Stopped, stop_on_signals
from bigfkc.cli.flags import (
    GroupedCommand,
    description_flags,
    json_flag,
    option_flags,
    output_flags,
    quiet_flag,
)
from bigfkc.cli.job_file import JobFile
from bigfkc.errors import InputError, TemporaryError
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
)
from bigfkc.runtime.executor import Progress
from bigfkc.runtime.local import tune_own_process


def main() -> None:
    tune_own_process()
    stop_on_signals()
    try:
        commands(prog_name="bigfkc")
    except (InputError, Stopped) as error:  # while the command line was being parsed
        click.echo(f"error: {error}", err=True)
        sys.exit(InputError.exit_status if isinstance(error, InputError) else TemporaryError.exit_status)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(bigfkc.__version__, prog_name="bigfkc")
def commands() -> None:
    """Fuzzy clusters of any shape in data larger than memory.

    Exit status: 0 done; 2 bad input or options; 3 drift, under --fail-on-drift; 75 temporary, so run
    again; 1 a bug.
    """


commands.command_class = GroupedCommand


def _run_job(command: str, flags: dict[str, Any]) -> None:
    console = Console.pop_from(flags)
    call = CALLS[command]

    def work(progress: Progress) -> dict[str, Any]:
        console.check_metrics_file()
        return call(flags, progress)

    console.run(work, partial(call.format_outcome, flags))


@commands.command()
@click.argument("input")
@click.argument("output")
@option_flags(Options)
@click.option("--dry-run", is_flag=True, help="Print the plan: passes, memory, output size, estimated time.")
@output_flags
def cluster(**flags: Any) -> None:
    """Cluster the rows of INPUT into a result store at OUTPUT. Run it again to resume."""
    _run_job("cluster", flags)


@commands.command()
@click.argument("result")
@click.argument("input")
@click.argument("output")
@option_flags(PredictOptions)
@output_flags
def predict(**flags: Any) -> None:
    """Label the rows of INPUT with the model in RESULT."""
    _run_job("predict", flags)


@commands.command()
@click.argument("result")
@click.argument("input")
@click.argument("output")
@option_flags(UpdateOptions)
@output_flags
def update(**flags: Any) -> None:
    """Fold the rows of INPUT into the model in RESULT, and label them. Clusters keep their numbers."""
    _run_job("update", flags)


@commands.command()
@click.argument("result")
@option_flags(AppendOptions)
@output_flags
def append(**flags: Any) -> None:
    """Label the rows that RESULT's input has gained, and add them to RESULT. Run it again to resume."""
    _run_job("append", flags)


@commands.command()
@click.argument("result")
@click.argument("output")
@option_flags(EditOptions)
@output_flags
def edit(**flags: Any) -> None:
    """Merge, split, drop and name the clusters of RESULT, into a new result at OUTPUT. No input is read."""
    _run_job("edit", flags)


@commands.command()
@click.argument("result")
@click.argument("output")
@option_flags(DedupeOptions)
@output_flags
def dedupe(**flags: Any) -> None:
    """Mark the rows of RESULT that repeat an earlier one, in a new result at OUTPUT. A rerun resumes."""
    _run_job("dedupe", flags)


@commands.command()
@click.argument("result")
@option_flags(CompareOptions)
@json_flag
@quiet_flag
def compare(**flags: Any) -> None:
    """Cross the clusters of RESULT with a column, a period, a file of labels or another result."""
    _run_job("compare", flags)


@commands.command()
@click.argument("job", type=click.Path(path_type=Path))
@click.option("--date", type=click.DateTime(["%Y-%m-%d"]), help="The day for {date}. Default: today in UTC.")
@output_flags
def run(job: Path, date: datetime | None, **flags: Any) -> None:
    """Run the job that a TOML file describes."""
    console = Console.pop_from(flags)
    read_job = cache(lambda: JobFile.read(job, (date or datetime.now(UTC)).date()))

    def work(progress: Progress) -> dict[str, Any]:
        console.metrics_file = console.metrics_file or read_job().metrics_file
        console.check_metrics_file()
        return read_job().run(progress)

    console.run(work, lambda outcome: read_job().format(outcome))


@commands.command()
@click.option("--rows", type=click.IntRange(100), default=12_000_000, show_default=True)
@click.option("--output", metavar="PATH", help="Where to write the result. Default: a new temporary folder.")
@output_flags
def demo(rows: int, output: str | None, **flags: Any) -> None:
    """Make a data set larger than the memory budget, cluster it, and print the score."""

    def work(progress: Progress) -> dict[str, Any]:
        from bigfkc.jobs.demo import demo

        return demo(rows, output, progress)

    Console.pop_from(flags).run(work, summary.format_demo)


@commands.command()
@click.argument("result")
@json_flag
@quiet_flag
def info(**flags: Any) -> None:
    """Show a result's status, options, automatic choices, cluster sizes and indices."""
    _run_job("info", flags)


@commands.command()
@click.argument("result")
@click.argument("file")
@option_flags(ExportOptions)
@json_flag
@quiet_flag
def export(**flags: Any) -> None:
    """Write a result's labels or other layers to a .parquet, .csv, .csv.gz or .tif FILE, or to a folder."""
    _run_job("export", flags)


@commands.command()
@click.argument("result")
@click.argument("file")
@option_flags(SampleOptions)
@json_flag
@quiet_flag
def sample(**flags: Any) -> None:
    """Write a balanced, varied set of RESULT's rows to a .parquet, .csv or .csv.gz FILE."""
    _run_job("sample", flags)


@commands.command()
@click.argument("result")
@description_flags
@json_flag
@quiet_flag
def describe(**flags: Any) -> None:
    """Say what sets each cluster of RESULT apart, and which rows show it."""
    _run_job("describe", flags)


@commands.command()
@click.argument("result")
@click.argument("file")
@description_flags
@quiet_flag
def report(**flags: Any) -> None:
    """Write one self-contained HTML page about RESULT to FILE."""
    _run_job("report", flags)
