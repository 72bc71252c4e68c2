"""Fuzzy kernel clustering for data larger than memory."""

from importlib import import_module
from typing import Any

from bigfkc.version import __version__

# Resolved on first use: scikit-learn alone costs seconds, and `bigfkc --help` must not pay for it.
_MODULES = {
    "cluster": "jobs.cluster",
    "predict": "jobs.predict",
    "update": "jobs.update",
    "append": "jobs.append",
    "edit": "jobs.edit",
    "dedupe": "jobs.dedupe",
    "compare": "delivery.compare",
    "export": "delivery.export",
    "sample": "delivery.sample",
    "describe": "descriptions.describe",
    "write_report": "report.page",
    "open_result": "jobs.result",
    "Result": "jobs.result",
    "Core": "protocol",
    "Problem": "protocol",
    "Hints": "protocol",
    "Stages": "protocol",
    "Model": "model",
    "Answer": "model",
    "Output": "model",
    "ClusterTree": "model",
    "Progress": "runtime.executor",
    "BigfkcError": "errors",
    "InputError": "errors",
    "DriftError": "errors",
    "TemporaryError": "errors",
    **dict.fromkeys(
        ["FuzzyKernelClustering", "RseKFCM", "RseRFCMK", "SpKFCM", "SpRFCMK", "OKFCM"], "estimators"
    ),
}
__all__ = ["__version__", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'bigfkc' has no attribute {name!r}")
    return getattr(import_module(f"bigfkc.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
