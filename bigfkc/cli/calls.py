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
    names_clusters: bool = False  # whether its summary gives the largest clusters' names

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

    def format_outcome(self, arguments: dict[str, Any], report: Report) -> str:
        if self.names_clusters and report["status"] == "complete":
            from bigfkc.descriptions.describe import name_clusters_if_quick

            resources = {name: arguments.get(name) for name in ("memory", "workers")}
            report = report | {"names": name_clusters_if_quick(report["output"], **resources)}
        return self.format(report)


def _read_info(result: str) -> Report:
    from bigfkc.jobs.result import Result, read_header

    store, header = read_header(result)
    if header["status"] == "complete":
        return Result(store, header).report
    known = {key: header[key] for key in ("status", "command", "options")}
    return {"input": header["input"]["name"], "output": str(store.location), **known}


CALLS = {
    "cluster": Call("cluster", options.Options, summary.format_run, names_clusters=True),
    "predict": Call("predict", options.PredictOptions, summary.format_run, names_clusters=True),
    "update": Call("update", options.UpdateOptions, summary.format_run, names_clusters=True),
    "append": Call("append", options.AppendOptions, summary.format_append),
    "edit": Call("edit", options.EditOptions, summary.format_edit),
    "dedupe": Call("dedupe", options.DedupeOptions, summary.format_dedupe),
    "compare": Call("compare", options.CompareOptions, summary.format_comparison),
    "export": Call("export", options.ExportOptions, summary.format_written),
    "sample": Call("sample", options.SampleOptions, summary.format_written),
    "describe": Call("describe", options.ResourceOptions, summary.format_description),
    "report": Call("write_report", options.ResourceOptions, lambda report: report["file"]),
    "info": Call("info", options.DeclaredOptions, summary.format_info),
}
