"""The cores that `--algorithm` can name, and building one from the options."""

import dataclasses
from importlib.metadata import entry_points
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from bigfkc.algorithms.additive import Additive
from bigfkc.algorithms.base import BuiltIn
from bigfkc.algorithms.compact import Compact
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
from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.kernels.classic import KERNELS
from bigfkc.options import MOST_CHOSEN_CLUSTERS, MOST_DENSE_CLUSTERS, Options, flag
from bigfkc.protocol import Core

ENTRY_POINTS = "bigfkc.cores"
_BUILT_IN: list[type[BuiltIn]] = [
    *(KFCM, MKFCM, KNERF, LSL, FLeCK, FCMK, RFCMK, FSC),
    *(SSKFCM, SSLSL, SSFLeCK, SSFCMK, SSRFCMK),
    *(KPCM, WKFCA, Adaptive, KIFCM, IT2MKFCM, MSV, Additive),
]
CORES = {core.algorithm: core for core in _BUILT_IN}
_SET_BY_OPTIONS = ("kernel", "m", "gamma", "landmarks")
_NOT_FOR_COMPACT = (
    *("method", "kernel", "landmarks"),
    *("known_labels", "label_column", "should_link", "should_not_link"),
)
_KERNEL_PARAMETERS = ("degree", "coef0")


def core_for(options: Options) -> Core:
    name, params = options.algorithm, options.params
    if isinstance(name, Core):
        if params:
            raise InputError("params only applies to an algorithm given by name. Set them on the core.")
        return name
    if name not in CORES:
        installed = entry_points(group=ENTRY_POINTS)
        if name not in installed.names:
            raise unknown_name("--algorithm", name, [*CORES, *sorted(installed.names)])
        try:
            return installed[name].load()(**params)
        except TypeError as fault:
            raise InputError(f"The {name} algorithm rejects --param: {fault}.") from None
    # The graph kernel is learned with its clusters, and takes known labels itself.
    on_graph = (name, options.kernel) in (("kfcm", None), ("kfcm", "graph"), ("ss-kfcm", "graph"))
    kind = GraphFCM if on_graph else CORES[name]
    if options.kernel == "precomputed" and options.kernel not in kind.kernels:
        relational = listing(key for key, core in CORES.items() if options.kernel in core.kernels)
        raise InputError(
            f"The {name} algorithm cannot use a precomputed matrix. Set --algorithm to one of: {relational}."
        )
    if options.kernel not in (None, "graph", *KERNELS, *kind.kernels):
        raise unknown_name("--kernel", str(options.kernel), dict.fromkeys(["graph", *KERNELS, *kind.kernels]))
    settings = {key: getattr(options, key) for key in _SET_BY_OPTIONS}
    settings = {key: value for key, value in settings.items() if value != "auto"}
    core = kind(**settings, **{key: _parameter(kind, key, value) for key, value in params.items()})
    for key in ("gamma", *_KERNEL_PARAMETERS):
        if key in settings | params and (
            core.kernel_name == "graph" or key not in core.kernel_type.parameters
        ):
            option = "--gamma" if key == "gamma" else f"--param {key}"
            other = "polynomial" if key in _KERNEL_PARAMETERS else "rbf"
            remedy = f", or add --kernel {other}" if other in CORES[name].kernels else ""
            raise InputError(f"The {core.kernel_name} kernel has no {key}. Leave out {option}{remedy}.")
    return core


def compact_core_for(options: Options) -> Core | None:
    """What takes the default core's place for balanced clusters, and for more than a graph can trace."""
    fewest, most = options.cluster_range
    needs = {
        "--balanced": options.balanced,
        "--strategy lloyd": options.strategy == "lloyd",
        f"-k above {MOST_DENSE_CLUSTERS:,}": fewest > MOST_DENSE_CLUSTERS,
    }
    against = [name for name in _NOT_FOR_COMPACT if getattr(options, name) is not None]
    against += ["algorithm"] * (options.algorithm != "kfcm") + ["params"] * bool(options.params)
    against += ["strategy"] * (options.strategy not in ("auto", "lloyd"))
    if (need := next((name for name in needs if needs[name]), None)) and fewest < most:
        raise InputError(f"{need} needs one number of clusters. Give it with -k.")
    if need and against:
        raise InputError(
            f"{need} makes compact clusters by k-means, which does not go with {flag(against[0])}. "
            "Leave out one of the two."
        )
    if need or (MOST_CHOSEN_CLUSTERS < fewest == most and not against):
        return Compact(options.balanced, None if options.m == "auto" else options.m)
    return None


def _parameter(kind: type[BuiltIn], name: str, value: Any) -> Any:
    known = [field.name for field in dataclasses.fields(kind) if field.name not in _SET_BY_OPTIONS]
    if name not in known:
        raise unknown_name(f"--param of {kind.algorithm}", name, known)
    try:
        return TypeAdapter(get_type_hints(kind, include_extras=True)[name]).validate_python(value)
    except ValidationError as fault:
        raise InputError(f"--param {name}={value}: {fault.errors()[0]['msg']}.") from None
