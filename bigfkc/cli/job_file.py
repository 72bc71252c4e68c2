"""A job described in TOML."""

import re
import tomllib
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Self

from bigfkc.errors import InputError, unknown_name
from bigfkc.options import DeclaredOptions, EditOptions, Options, PredictOptions, SampleOptions, UpdateOptions

# Each command's options, and the paths that it must be given.
COMMANDS: dict[str, tuple[type[DeclaredOptions], tuple[str, ...]]] = {
    "cluster": (Options, ("input", "output")),
    "predict": (PredictOptions, ("result", "input", "output")),
    "update": (UpdateOptions, ("result", "input", "output")),
    "edit": (EditOptions, ("result", "output")),
    "sample": (SampleOptions, ("result", "file")),
}
_PATHS = (
    "result",
    "input",
    "output",
    "file",
    "should_link",
    "should_not_link",
    "known_labels",
    "mask",
    "within",
    "metrics_file",
)


@dataclass(frozen=True)
class JobFile:
    command: str
    arguments: dict[str, Any]  # the keywords of the function of that name
    metrics_file: str | None

    @classmethod
    def read(cls, path: Path, day: date) -> Self:
        """Relative paths start at the file's folder, since a scheduler may start the job anywhere."""
        try:
            keys = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(
                f"The job file {path} cannot be read: {error}. It must be TOML, in UTF-8."
            ) from None
        command = str(keys.pop("command", "cluster"))
        if command not in COMMANDS:
            raise unknown_name(f"command in {path}:", command, COMMANDS)
        options, required = COMMANDS[command]
        known = [*required, *options.model_fields, "command", "metrics_file"]
        if command == "cluster":
            known.append("dry_run")
        for key in keys:
            if key not in known:
                raise unknown_name(f"key in {path}:", key, known)
        for key in required:
            if not isinstance(keys.get(key), str):
                raise InputError(f'The job file {path} has no {key}. Add a line such as {key} = "name.zarr".')
        for key in _PATHS:
            if isinstance(text := keys.get(key), str):
                text = text.replace("{date}", day.isoformat())
                text = text.replace("{yesterday}", (day - timedelta(days=1)).isoformat())
                if unknown := re.search(r"\{\w*\}", text):
                    raise unknown_name(f"placeholder in {path}:", unknown[0], ["{date}", "{yesterday}"])
                keys[key] = text if "://" in text else str(path.parent / Path(text).expanduser())
        return cls(command, keys, keys.pop("metrics_file", None))
