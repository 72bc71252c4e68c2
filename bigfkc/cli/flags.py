"""Command-line flags, made from the one declaration of the options, and their groups in `--help`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from bigfkc.errors import InputError
from bigfkc.options import DeclaredOptions, ResourceOptions, flag

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Command], Command]

# These options may be repeated. Repeats of the first kind mean one list with commas.
_JOINED = ("keep", "layers", "level", "using", "without")
_LISTED = ("where", "merge", "split", "drop", "name")

# The groups of a long `--help`. An option that is in none of them is listed first, as a common one.
_HELP_GROUPS = {
    "Reading the input": "array feature_dim all_columns exclude embed weights missing nodata absent_chunks",
    "Choosing rows": "where mask within",
    "Preparing rows": "scale metric batch",
    "Steering": "min_cluster_size balanced label_column known_labels should_link should_not_link",
    "The algorithm": "algorithm kernel m gamma params landmarks",
    "The strategy": "strategy sample_size batch_size sampling prototypes",
    "Running": "workers scheduler patience",
    "Output": "as_json quiet log_format metrics_file help",
}
_MAX_UNGROUPED = 15  # options


class GroupedCommand(click.Command):
    """A command whose help lists its options in groups, if they are many."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(context) if isinstance(param, click.Option)]
        entries = {option.name: option.get_help_record(context) for option in options}
        records = {name: record for name, record in entries.items() if record}
        if len(records) <= _MAX_UNGROUPED:
            return super().format_options(context, formatter)
        groups = {
            title: [records.pop(name) for name in names.split() if name in records]
            for title, names in _HELP_GROUPS.items()
        }
        for title, group in {"Common options": list(records.values()), **groups}.items():
            if group:
                with formatter.section(title):
                    formatter.write_dl(group)


def option_flags(options: type[DeclaredOptions], names: Iterable[str] | None = None) -> Decorator:
    """Add a flag for each declared option, or for those named.

    Values stay text, and None if absent, so that validation and defaults have one home.
    """
    if names is None:  # a class's own options are listed before those that it inherits
        declared = (name for base in options.__mro__ for name in getattr(base, "__annotations__", ()))
        names = [name for name in dict.fromkeys(declared) if name in options.model_fields]
    return _combine(*(_make_flag(name, options.model_fields[name]) for name in names))


def _make_flag(name: str, field: Any) -> Decorator:
    settings: dict[str, Any] = {"help": field.description, "metavar": field.json_schema_extra["metavar"]}
    if field.annotation is bool:
        settings["is_flag"] = True
    elif name == "params":
        settings |= {"multiple": True, "callback": _parse_params}
    elif name in _LISTED:
        settings |= {"multiple": True, "callback": lambda context, option, texts: texts or None}
    elif name in _JOINED:
        settings |= {"multiple": True, "callback": lambda context, option, texts: ",".join(texts) or None}
    short = ["-k"] if name == "n_clusters" else []
    return click.option(*short, flag(name), name, required=field.is_required(), **settings)


def _parse_params(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    params = {}
    for text in texts:
        if "=" not in text:
            raise InputError(f"--param {text} has no value. Write it as NAME=VALUE.")
        name, value = text.split("=", 1)
        params[name.strip().replace("-", "_")] = value
    return params


def _combine(*decorators: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for add in reversed(decorators):
            command = add(command)
        return command

    return decorate


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the outcome as one JSON object.")
quiet_flag = click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
output_flags = _combine(
    json_flag,
    quiet_flag,
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        help="The form of lines on standard error.",
    ),
    click.option("--metrics-file", metavar="FILE", help="Write the run's figures there for Prometheus."),
)
description_flags = _combine(
    click.option(
        "--using",
        metavar="A,B",
        multiple=True,
        callback=lambda context, option, texts: ",".join(texts),
        help="Columns of the input, or an array such as X. Default: the clustered features.",
    ),
    click.option("--level", type=int, metavar="K", help="The tree's cut into K clusters."),
    click.option("--input", metavar="PATH", help="Where the input is, if it has moved."),
    option_flags(ResourceOptions, ["memory", "workers", "scheduler"]),
)
