"""Command-line flags, made from the options' one declaration."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from bigfkc.errors import InputError
from bigfkc.options import Declared, flag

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
