"""The cores that `--algorithm` can name, and the functions that build one from the options."""

import dataclasses
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from bigfkc.algorithms.additive import Additive
from bigfkc.algorithms.base import BuiltInCore
from bigfkc.algorithms.compact import CompactCore
from bigfkc.algorithms.fcmk import FCMK
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.algorithms.it2 import IT2MKFCM
from bigfkc.algorithms.kfcm import KFCM
from bigfkc.algorithms.kifcm import KIFCM
from bigfkc.algorithms.kpcm import KPCM
from bigfkc.algorithms.mkfcm import MKFCM
from bigfkc.algorithms.msv import MSV
from bigfkc.algorithms.relational import KNERF, LSL, RFCMK, FLeCK
from bigfkc.algorithms.semisupervised import SSFCMK, SSKFCM, SSLSL, SSRFCMK, SSFLeCK
from bigfkc.algorithms.spectral import FSC
from bigfkc.algorithms.weighted_features import WKFCA, Adaptive
from bigfkc.errors import InputError, join_names, unknown_name
from bigfkc.kernels.classic import KERNELS
from bigfkc.options import MAX_CHOSEN_CLUSTERS, MAX_DENSE_CLUSTERS, Options, flag
from bigfkc.protocol import Core

_ENTRY_POINTS = "bigfkc.cores"
_BUILT_IN: list[type[BuiltInCore]] = [
    *(KFCM, MKFCM, KNERF, LSL, FLeCK, FCMK, RFCMK, FSC),
    *(SSKFCM, SSLSL, SSFLeCK, SSFCMK, SSRFCMK),
    *(KPCM, WKFCA, Adaptive, KIFCM, IT2MKFCM, MSV, Additive),
]
CORES = {core.algorithm: core for core in _BUILT_IN}
_SET_BY_OPTIONS = ("kernel", "m", "gamma", "landmarks")  # A core's other fields are set with `--param`.
_POLYNOMIAL_PARAMETERS = ("degree", "coef0")
_HINT_OPTIONS = ("known_labels", "label_column", "should_link", "should_not_link")
_NOT_FOR_COMPACT = ("method", "kernel", "landmarks", *_HINT_OPTIONS)


def build_core(options: Options) -> Core:
    """Return the core that the options ask for: a given instance, a built-in core or an installed one."""
    name, params = options.algorithm, options.params
    if isinstance(name, Core):
        if params:
            raise InputError("params only applies to an algorithm given by name. Set them on the core.")
        return name
    if name not in CORES:
        return _load_installed_core(name, params)
    core_type = _choose_core_type(name, options.kernel)
    settings = {key: getattr(options, key) for key in _SET_BY_OPTIONS}
    settings = {key: value for key, value in settings.items() if value != "auto"}
    settings |= {key: _validate_parameter(core_type, key, value) for key, value in params.items()}
    core = core_type(**settings)
    for key in ("gamma", *_POLYNOMIAL_PARAMETERS):
        if key in settings:
            _require_kernel_parameter(core, key, CORES[name].kernels)
    return core


def build_compact_core(options: Options) -> Core | None:
    """Return the k-means core if it should replace the default core, and otherwise None.

    It does so for balanced clusters, and for more clusters than a graph can resolve.
    """
    min_clusters, max_clusters = options.cluster_range
    triggers = {
        "--balanced": options.balanced,
        "--strategy lloyd": options.strategy == "lloyd",
        f"-k above {MAX_DENSE_CLUSTERS:,}": min_clusters > MAX_DENSE_CLUSTERS,
    }
    required_by = next((name for name, applies in triggers.items() if applies), None)
    conflicts = _find_compact_conflicts(options)
    if required_by and min_clusters < max_clusters:
        raise InputError(f"{required_by} needs one number of clusters. Give it with -k.")
    if required_by and conflicts:
        raise InputError(
            f"{required_by} makes compact clusters by k-means, which does not go with {flag(conflicts[0])}. "
            "Leave out one of the two."
        )
    is_preferred = min_clusters == max_clusters and min_clusters > MAX_CHOSEN_CLUSTERS and not conflicts
    if required_by or is_preferred:
        return CompactCore(options.balanced, None if options.m == "auto" else options.m)
    return None


def _load_installed_core(name: str, params: Mapping[str, Any]) -> Core:
    installed = entry_points(group=_ENTRY_POINTS)
    if name not in installed.names:
        raise unknown_name("--algorithm", name, [*CORES, *sorted(installed.names)])
    try:
        return installed[name].load()(**params)
    except TypeError as error:
        raise InputError(f"The {name} algorithm rejects --param: {error}.") from None


def _choose_core_type(name: str, kernel: str | None) -> type[BuiltInCore]:
    # The graph kernel is learned together with its clusters, and takes known labels itself.
    uses_graph = (name, kernel) in (("kfcm", None), ("kfcm", "graph"), ("ss-kfcm", "graph"))
    core_type = GraphFCM if uses_graph else CORES[name]
    if kernel == "precomputed" and kernel not in core_type.kernels:
        relational = join_names(key for key, core in CORES.items() if kernel in core.kernels)
        raise InputError(
            f"The {name} algorithm cannot use a precomputed matrix. Set --algorithm to one of: {relational}."
        )
    known_kernels = dict.fromkeys(["graph", *KERNELS, *core_type.kernels])
    if kernel is not None and kernel not in known_kernels:
        raise unknown_name("--kernel", kernel, known_kernels)
    return core_type


def _validate_parameter(core_type: type[BuiltInCore], name: str, value: Any) -> Any:
    """Return the value of a `--param`, converted to the type of the core's field."""
    known = [field.name for field in dataclasses.fields(core_type) if field.name not in _SET_BY_OPTIONS]
    if name not in known:
        raise unknown_name(f"--param of {core_type.algorithm}", name, known)
    try:
        return TypeAdapter(get_type_hints(core_type, include_extras=True)[name]).validate_python(value)
    except ValidationError as error:
        raise InputError(f"--param {name}={value}: {error.errors()[0]['msg']}.") from None


def _require_kernel_parameter(core: BuiltInCore, name: str, available_kernels: tuple[str, ...]) -> None:
    if core.kernel_name != "graph" and name in core.kernel_type.parameters:
        return
    option = "--gamma" if name == "gamma" else f"--param {name}"
    alternative = "polynomial" if name in _POLYNOMIAL_PARAMETERS else "rbf"
    remedy = f", or add --kernel {alternative}" if alternative in available_kernels else ""
    raise InputError(f"The {core.kernel_name} kernel has no {name}. Leave out {option}{remedy}.")


def _find_compact_conflicts(options: Options) -> list[str]:
    """Return the names of the options that are set and that the k-means core cannot follow."""
    conflicts = [name for name in _NOT_FOR_COMPACT if getattr(options, name) is not None]
    if options.algorithm != "kfcm":
        conflicts.append("algorithm")
    if options.params:
        conflicts.append("params")
    if options.strategy not in ("auto", "lloyd"):
        conflicts.append("strategy")
    return conflicts
