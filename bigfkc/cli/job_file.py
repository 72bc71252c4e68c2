"""A job described in TOML: one command, or several steps."""

import re
import tomllib
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Self

from bigfkc.cli.calls import CALLS, Report
from bigfkc.errors import DriftError, InputError, unknown_name
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Progress, log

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
_NAMES_OR_PATHS = ("with_", "embed")
_SHARED_BY_STEPS = ("result", *ResourceOptions.model_fields)


@dataclass(frozen=True)
class Step:
    command: str
    arguments: dict[str, Any]  # the keywords of the command's function


@dataclass(frozen=True)
class JobFile:
    steps: list[Step]
    metrics_file: str | None
    lists_steps: bool  # whether it has [[step]] tables, and so a report for each

    @classmethod
    def read(cls, path: Path, day: date) -> Self:
        """Read and check every step, so that a slip in the last is not found after the first has run."""
        try:
            keys = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(
                f"The job file {path} cannot be read: {error}. It must be TOML, in UTF-8."
            ) from None
        metrics_file = _resolve_values({"metrics_file": keys.pop("metrics_file", None)}, path, day)[
            "metrics_file"
        ]
        if "step" not in keys:
            return cls([_read_step(keys, {}, path, day)], metrics_file, lists_steps=False)
        tables = keys.pop("step")
        if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            raise InputError(f"The steps of {path} are not tables. Begin each with a line [[step]].")
        for key in keys.keys() - set(_SHARED_BY_STEPS):
            raise unknown_name(f"key above the steps of {path}:", key, [*_SHARED_BY_STEPS, "metrics_file"])
        return cls([_read_step(table, keys, path, day) for table in tables], metrics_file, lists_steps=True)

    def run(self, progress: Progress) -> Report:
        """Run the steps in order. Drift stops none of them, and only sets the exit status."""
        if not self.lists_steps:
            (step,) = self.steps
            return CALLS[step.command](step.arguments, progress)
        outcome: Report = {"status": "complete", "exit_status": 0, "steps": []}
        for number, step in enumerate(self.steps, 1):
            log.info(f"Step {number} of {len(self.steps)}: {step.command}")
            try:
                outcome["steps"].append(CALLS[step.command](step.arguments, progress))
            except DriftError as error:
                log.error(error, extra={"fields": {"exit_status": error.exit_status}})
                outcome["steps"].append(error.result.report)
                outcome["exit_status"] = error.exit_status
        return outcome

    def format(self, outcome: Report) -> str:
        reports = outcome["steps"] if self.lists_steps else [outcome]
        return "\n\n".join(
            CALLS[step.command].format_outcome(step.arguments, report)
            for step, report in zip(self.steps, reports, strict=True)
        )


def _read_step(keys: dict[str, Any], shared: dict[str, Any], path: Path, day: date) -> Step:
    command = str(keys.pop("command", "cluster")).lower()
    if command not in CALLS:
        raise unknown_name(f"command in {path}:", command, CALLS)
    call = CALLS[command]
    keys = {
        "with_" if key == "with" else key: value for key, value in keys.items()
    }  # Python reserves the word.
    parameters = {name: parameter for name, parameter in call.parameters.items() if name != "progress"}
    for key in keys.keys() - parameters.keys():
        raise unknown_name(f"key in {path}:", key, [*parameters, "command", "metrics_file"])
    keys = {key: value for key, value in shared.items() if key in parameters} | keys
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty or name == "output"
        if is_required and not isinstance(keys.get(name), str):
            key = name.rstrip("_")
            raise InputError(f'The job file {path} has no {key}. Add a line such as {key} = "name.zarr".')
    keys = _resolve_values(keys, path, day)
    call.declared.parse({key: value for key, value in keys.items() if key in call.declared.model_fields})
    return Step(command, keys)


def _resolve_values(keys: dict[str, Any], path: Path, day: date) -> dict[str, Any]:
    """Fill in the dates. Relative paths start at the file's folder, since a job may be started anywhere."""

    def fill_in_dates(value: Any) -> Any:
        if isinstance(value, list):
            return [fill_in_dates(item) for item in value]
        if not isinstance(value, str):
            return value
        value = value.replace("{date}", day.isoformat())
        return value.replace("{yesterday}", (day - timedelta(days=1)).isoformat())

    keys = {key: fill_in_dates(value) for key, value in keys.items()}
    for key in (*_PATHS, "where"):
        if unknown := re.search(r"\{\w*\}", str(keys.get(key))):
            raise unknown_name(f"placeholder in {path}:", unknown[0], ["{date}", "{yesterday}"])
    for key in _PATHS:
        if isinstance(text := keys.get(key), str) and "://" not in text:
            keys[key] = str(path.parent / Path(text).expanduser())
    for key in _NAMES_OR_PATHS:
        if isinstance(text := keys.get(key), str) and _is_relative_path(text, path.parent):
            keys[key] = str(path.parent / text)
    return keys


def _is_relative_path(text: str, folder: Path) -> bool:
    """Tell a path from a column's or a model's name. A result or an array may be made by an earlier step."""
    is_named_like_one = text.startswith(".") or text.rstrip("/").lower().endswith((".zarr", ".npy"))
    return "://" not in text and not text.startswith("~") and (is_named_like_one or (folder / text).exists())
