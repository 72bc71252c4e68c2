"""The commands that say what a result's clusters are."""

from collections.abc import Callable
from typing import Any

import click

import bigfkc
from bigfkc.cli.declared import Command
from bigfkc.cli.outcome import Outcome
from bigfkc.options import ResourceOptions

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
