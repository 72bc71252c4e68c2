"""What each command calls, and how it shows the outcome. The command line and job files share this."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import bigfkc
from bigfkc import options
from bigfkc.cli import summary
from bigfkc.runtime.executor import Progress

Report = dict[str, Any]


@dataclass(frozen=True)
class Call:
    name: str  # of the public function
    declared: type[options.DeclaredOptions]  # those of its keywords that can be checked beforehand
    format: Callable[[Report], str]

    @property
    def function(self) -> Callable[..., Any]:
        return _read_info if self.name == "info" else getattr(bigfkc, self.name)

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    def __call__(self, arguments: dict[str, Any], progress: Progress) -> Report:
        if "progress" in self.parameters:
            arguments = arguments | {"progress": progress}
        outcome = self.function(**arguments)
        if outcome is None:
            return {"status": "complete", "file": arguments["file"]}
        return outcome if isinstance(outcome, dict) else outcome.report


def _read_info(result: str) -> Report:
    from bigfkc.jobs.result import Result, read_header

    store, header = read_header(result)
    if header["status"] == "complete":
        return Result(store, header).report
    known = {key: header[key] for key in ("status", "command", "options")}
    return {"input": header["input"]["name"], "output": str(store.location), **known}


CALLS = {
    "cluster": Call("cluster", options.Options, summary.format_run),
    "predict": Call("predict", options.PredictOptions, summary.format_run),
    "update": Call("update", options.UpdateOptions, summary.format_run),
    "append": Call("append", options.AppendOptions, summary.format_append),
    "edit": Call("edit", options.EditOptions, summary.format_edit),
    "export": Call("export", options.ExportOptions, summary.format_written),
    "sample": Call("sample", options.SampleOptions, summary.format_written),
    "describe": Call("describe", options.ResourceOptions, summary.format_description),
    "report": Call("write_report", options.ResourceOptions, lambda report: report["file"]),
    "info": Call("info", options.DeclaredOptions, summary.format_info),
}
