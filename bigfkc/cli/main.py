"""The commands. The engine is imported inside each, so that `--help` is instant.

MERGED cli.describing: The commands that say what a result's clusters are.

MERGED cli.declared: Command-line flags, made from the options' one declaration.
"""

import sys
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import click

import bigfkc
from bigfkc.cli import summary
from bigfkc.cli.console import Outcome, Stopped, output_flags, stop_on_signals
from bigfkc.errors import InputError, TemporaryError
from bigfkc.options import (
    Declared,
    EditOptions,
    ExportOptions,
    Options,
    PredictOptions,
    ResourceOptions,
    SampleOptions,
    UpdateOptions,
    flag,
)
from bigfkc.runtime.executor import Progress
from bigfkc.runtime.local import tune_own_process

Command = TypeVar("Command", bound=Callable[..., Any])

# The options that may be repeated. Repeats of the first kind mean one list with commas.
_JOINED, _LISTED = ("keep", "layers", "level"), ("where", "merge", "split", "drop", "name")


def flags_of(options: type[Declared]) -> Callable[[Command], Command]:
    """Values stay text, and None if absent, so that validation and defaults have one home."""

    def decorate(command: Command) -> Command:
        # A class's own options are listed before those that it inherits.
        names = [name for base in options.__mro__ for name in getattr(base, "__annotations__", ())]
        for name in reversed([name for name in dict.fromkeys(names) if name in options.model_fields]):
            field = options.model_fields[name]
            how: dict[str, Any] = {"help": field.description, "metavar": field.json_schema_extra["metavar"]}  # type: ignore[index]
            if field.annotation is bool:
                how |= {"is_flag": True}
            elif name == "params":
                how |= {"multiple": True, "callback": _pairs}
            elif name in _LISTED:
                how |= {"multiple": True, "callback": lambda context, option, texts: texts or None}
            elif name in _JOINED:
                how |= {"multiple": True, "callback": lambda context, option, texts: ",".join(texts) or None}
            short = ["-k"] if name == "n_clusters" else []
            command = click.option(*short, flag(name), name, required=field.is_required(), **how)(command)
        return command

    return decorate


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise InputError(f"--param {text} has no value. Write it as NAME=VALUE.")
    return {name.strip().replace("-", "_"): value for name, value in (text.split("=", 1) for text in texts)}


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
    outcome.of(lambda progress: _job(command, outcome, flags, progress), summary.run)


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
        from bigfkc.cli.job_file import JobFile

        described = JobFile.read(job, (date or datetime.now(UTC)).date())
        outcome.metrics_file = outcome.metrics_file or described.metrics_file
        return _job(described.command, outcome, described.arguments, progress)

    outcome.of(work, summary.run)


@commands.command()
@click.option("--rows", type=click.IntRange(100), default=12_000_000, show_default=True)
@click.option("--output", metavar="PATH", help="Where to write the result. Default: a new temporary folder.")
@output_flags
def demo(rows: int, output: str | None, **flags: Any) -> None:
    """Make a data set larger than the memory budget, cluster it, and print the score."""

    def work(progress: Progress) -> dict[str, Any]:
        from bigfkc.jobs.demo import demo

        return demo(rows, output, progress)

    Outcome.taken_from(flags).of(work, summary.demo)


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

    Outcome(as_json).of(work, summary.info)


@commands.command()
@click.argument("result")
@click.argument("file")
@flags_of(ExportOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def export(**flags: Any) -> None:
    """Write a result's labels, memberships or other layers to a .parquet, .csv, .csv.gz or .tif FILE."""
    Outcome.taken_from(flags).of(lambda progress: bigfkc.export(**flags), summary.run)


@commands.command()
@click.argument("result")
@click.argument("file")
@flags_of(SampleOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def sample(**flags: Any) -> None:
    """Write a balanced, varied set of RESULT's rows to a .parquet, .csv or .csv.gz FILE."""
    _run_job("sample", flags)


def main() -> None:
    tune_own_process()
    stop_on_signals()
    try:
        commands(prog_name="bigfkc")
    except (InputError, Stopped) as fault:  # while the command line was being parsed
        click.echo(f"error: {fault}", err=True)
        sys.exit(InputError.exit_status if isinstance(fault, InputError) else TemporaryError.exit_status)


_EXAMPLE_CHARACTERS, _TRAITS_SHOWN = 100, 6


def _description_flags(command: Command) -> Command:
    flags: list[Callable[[Command], Command]] = [
        click.option(
            "--using",
            metavar="A,B",
            multiple=True,
            callback=lambda context, option, texts: ",".join(texts),
            help="Columns of the input, or an array such as X. Default: the clustered features.",
        ),
        click.option("--level", type=int, metavar="K", help="The tree's cut into K clusters."),
        click.option("--input", metavar="PATH", help="Where the input is, if it has moved."),
    ]
    for name in ("memory", "workers", "scheduler"):
        field: Any = ResourceOptions.model_fields[name]
        flags.append(click.option(f"--{name}", help=field.description, **field.json_schema_extra))
    for add in reversed(flags):
        command = add(command)
    return command


@click.command()
@click.argument("result")
@_description_flags
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every trait and example.")
def describe(**flags: Any) -> None:
    """Say what sets each cluster of RESULT apart, and which rows show it."""
    Outcome.taken_from(flags).of(lambda progress: bigfkc.describe(**flags, progress=progress), _table)


@click.command()
@click.argument("result")
@click.argument("file")
@_description_flags
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def report(**flags: Any) -> None:
    """Write one self-contained HTML page about RESULT to FILE."""
    Outcome.taken_from(flags).of(
        lambda progress: bigfkc.write_report(**flags, progress=progress) or {}, lambda _: flags["file"]
    )


def _table(description: dict[str, Any]) -> str:
    from bigfkc.descriptions.wording import area, cells_text, detail, percent, phrase, verdict

    clusters = description["clusters"]
    forms: dict[str, tuple[str, Callable[[Any], str]]] = {
        "cluster": ("cluster", str),
        "size": ("rows", "{:,}".format),
        "share": ("share", percent),
        "area_m2": ("area", area),
        "stability": ("stability", "{:.2f}".format),
        "certainty": ("certainty", "{:.2f}".format),
    }
    columns = [
        [title, *("-" if c[key] is None else form(c[key]) for c in clusters)]
        for key, (title, form) in forms.items()
        if any(c.get(key) is not None for c in clusters)
    ]
    widths = [max(map(len, column)) for column in columns]
    heads = ["  ".join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True)]
    lines = [*filter(None, [verdict(description["structure"])]), f"{heads[0]}  name, and what sets it apart"]
    for head, cluster in zip(heads[1:], clusters, strict=True):
        traits = cluster["traits"][:_TRAITS_SHOWN]
        words = ", ".join(trait["value"] for trait in traits if trait["kind"] == "word")
        told = [cluster["name"], *[f"words: {words}"] * bool(words)]
        told += [f"{phrase(trait)}: {detail(trait)}" for trait in traits if trait["kind"] != "word"]
        told += [
            f"e.g. row {row['row']:,}  {cells_text(row, _EXAMPLE_CHARACTERS, traits)}"
            for row in cluster["typical"][:1]
        ]
        lines += [f"{head if not place else '':{len(head)}}  {text}" for place, text in enumerate(told)]
    # A cell may hold a line break, or an escape sequence that a terminal would obey.
    return "\n".join("".join(c if c.isprintable() else " " for c in line).rstrip() for line in lines)


# Each command's options, and the paths that it must be given.


commands.add_command(report)
commands.add_command(describe)
