"""The options of a run, declared once for the command line, job files, the functions and the estimators."""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from numbers import Integral
from typing import Annotated, Any, Literal, Self, TypeVar, cast

import humanfriendly
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from bigfkc.errors import InputError, unknown_name, without_secrets

MAX_CLUSTERS = 100_000
MAX_CHOSEN_CLUSTERS = 1000
MAX_DENSE_CLUSTERS = 4096  # up to this, a row may have a membership in every cluster
_DEFAULT_TOP_OF_MANY = 3
# The papers' methods, each a strategy and an algorithm.
METHODS = {
    "rseKFCM": ("rse", "kfcm"),
    "rseRFCMK": ("rse", "rfcmk"),
    "spKFCM": ("sp", "kfcm"),
    "spRFCMK": ("sp", "rfcmk"),
    "oKFCM": ("online", "kfcm"),
    "akFCM": ("approx", "kfcm"),
}

_IRREGULAR_FLAGS = {"n_clusters": "--clusters", "params": "--param", "n": "-n"}
# An option's type in Python's docstrings follows from its placeholder in the help, unless it names one.
_PYTHON_TYPES = {
    "": "bool",
    "N": "int",
    "K": "int",
    "SECONDS": "float",
    "SHARE": "float",
    "VALUE": "float",
    "A,B": "str or list of str",
    "FILE": "str or path-like",
    "MODEL": "str or path-like",
    "SIZE": "int or str",
}

Path = str | os.PathLike[str]
Public = TypeVar("Public", bound=Callable[..., Any])

_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_AsText = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
_Count = Annotated[int, Field(ge=1)]


def _parse_names(value: Any) -> Any:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else list(value)
    if not names or "" in names or len(set(names)) < len(names):
        raise ValueError("give each name once")
    return names


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)


Names = Annotated[tuple[str, ...], BeforeValidator(_parse_names)]


def flag(name: str) -> str:
    """Return an option's spelling on the command line."""
    return _IRREGULAR_FLAGS.get(name, "--" + name.rstrip("_").replace("_", "-"))


def _option(default: Any, metavar: str, description: str, python_type: str | None = None) -> Any:
    python_type = python_type or _PYTHON_TYPES.get(metavar, "str")
    return Field(
        default, description=description, json_schema_extra={"metavar": metavar, "type": python_type}
    )


class DeclaredOptions(BaseModel):
    """The base of each command's options."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @classmethod
    def pick_given(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of a function's arguments that are options, and were given."""
        return {name: arguments[name] for name in cls.model_fields if arguments[name] is not None}

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Validate keywords. None means "not given"."""
        for name in given.keys() - cls.model_fields.keys():
            raise unknown_name("option", name, cls.model_fields)
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            shown = without_secrets(f" cannot be {given[name]!r}") if name in given else ""
            cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
            raise InputError(f"{flag(name)}{shown}: {cause}. {cls.model_fields[name].description}") from None


class Budget(DeclaredOptions):
    memory: int | None = _option(
        None,
        "SIZE",
        "Peak memory here and on each Dask worker, as in 2GiB. Default: 3/4 of the limit.",
    )

    @field_validator("memory", mode="before")
    @classmethod
    def _parse_size(cls, value: Any) -> Any:
        try:
            return humanfriendly.parse_size(value) if isinstance(value, str) else value
        except humanfriendly.InvalidSize:
            raise ValueError("that is not a size") from None


class ResourceOptions(Budget):
    """Options that never change the result, and so may differ when a run is resumed."""

    workers: _Count | None = _option(None, "N", "Blocks worked on at once. Default: one for each core.")
    scheduler: Any = _option(
        None,
        "WHERE",
        "Where to work: threads (the default), processes, a tcp:// or tls:// address, or a scheduler file.",
        "str or distributed.Client",
    )
    patience: Annotated[float, Field(gt=0)] = _option(
        60.0, "SECONDS", "How long to wait for a Dask scheduler or its first worker. Default: 60."
    )


class OutputOptions(ResourceOptions):
    """Options of every command that writes a new result."""

    overwrite: bool = _option(False, "", "Replace an existing bigfkc result.")


class LabelOptions(OutputOptions):
    """Options of every command that reads rows and writes labels."""

    array: str | None = _option(None, "PATH", "Which array of a store or file to read, as in obsm/X_pca.")
    columns: Names | None = _option(
        None, "A,B", "Columns or variables to use, also as at:hour. Default: the numbers."
    )
    text: str | None = _option(None, "COLUMN", "A column of texts, to embed and cluster by meaning.")
    embed: Annotated[str | None, _AsText] = _option(
        None, "MODEL", "An ONNX model for --text: a Hugging Face name or a folder. Default: all-MiniLM-L6-v2."
    )
    batch: str | None = _option(
        None,
        "COLUMN",
        "A column of batches, sites or dates, whose differences are removed cluster by cluster.",
    )
    feature_dim: str | None = _option(
        None, "NAME", "The axis that holds the features. Default: the last.", "str or int"
    )
    weights: Any = _option(
        None, "NAME", "A column or array of row weights.", "str or array-like of shape (n_rows,)"
    )
    mask: Annotated[str | None, _AsText] = _option(
        None, "FILE", "A raster (0 or nodata is outside) or GeoJSON polygons. Rows outside are skipped."
    )
    where: Annotated[tuple[str, ...], BeforeValidator(_as_list)] | None = _option(
        None,
        "'A=B'",
        "Only the rows where a column is = != < <= > or >= a value, as in lang=de,fr. Repeats all hold.",
        "str or list of str",
    )
    within: str | None = _option(
        None,
        "RESULT:A,B",
        "Only the rows of these clusters of an earlier result on this input.",
        "str or tuple of (Result, list of int)",
    )
    missing: Annotated[Literal["skip", "error", "impute"], _AnyCase] = _option(
        "skip", "HOW", "For a row with a missing value: skip (the default), error, or impute from like rows."
    )
    nodata: float | None = _option(None, "VALUE", "A value that means missing, as the input stores it.")
    absent_chunks: Annotated[Literal["missing", "fill"] | None, _AnyCase] = _option(
        None,
        "HOW",
        "Rows wholly in a store's absent chunks: missing (the default), or its fill value with fill.",
    )
    top: Annotated[int, Field(ge=0)] | None = _option(
        None,
        "N",
        "Keep each row's N largest memberships; 0 keeps none. Default: all, or 3 above 4,096 clusters.",
    )

    @field_validator("within", mode="before")
    @classmethod
    def _parse_within(cls, value: Any) -> str:
        """Normalise it to "path:0,3". In Python it may be a pair: a result or its path, and its clusters."""
        if isinstance(value, tuple | list) and len(value) == 2:
            result, clusters = value
            value = f"{getattr(result, 'path', result)}:{','.join(map(str, _as_list(clusters)))}"
        match = re.fullmatch(r"(.+):( *\d+ *(, *\d+ *)*)", str(value), re.S)
        if not match:
            raise ValueError("give a result's path, a colon and its clusters, as in first.zarr:0,3")
        numbers = sorted({int(number) for number in match[2].split(",")})
        return f"{match[1]}:{','.join(map(str, numbers))}"

    @field_validator("feature_dim", mode="before")
    @classmethod
    def _parse_axis(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value


class _DriftOptions(DeclaredOptions):
    fail_on_drift: bool = _option(
        False, "", "If the new rows have drifted, write the result and then exit with 3, or raise DriftError."
    )


class _LearningOptions(DeclaredOptions):
    decay: Annotated[float, Field(ge=0, lt=1)] = _option(
        0.0, "SHARE", "The share of their weight that earlier rows lose, from 0 (the default) to below 1."
    )
    grow: bool = _option(False, "", "Give each new dense group of rows a cluster, with the next free number.")


class PredictOptions(_DriftOptions, LabelOptions):
    pass


class UpdateOptions(_LearningOptions, PredictOptions):
    pass


class _InputOptions(DeclaredOptions):
    input: Any = _option(
        None,
        "PATH",
        "Where the input is, if it has moved or was in memory.",
        "path-like, array-like or frame",
    )


class AppendOptions(_LearningOptions, _DriftOptions, _InputOptions, ResourceOptions):
    learn: bool = _option(False, "", "Fold the new rows into the model first, as update does.")
    embed: Annotated[str | None, _AsText] = _option(
        None, "MODEL", "Where the text model is, if it has moved."
    )


class Options(LabelOptions):
    """The options of `cluster`."""

    n_clusters: tuple[int, int] | None = _option(
        None,
        "N|A:B|auto",
        "How many clusters, or a range to choose from. Default: auto, from 1 to 1,000.",
        "int, str, range or tuple of (int, int)",
    )
    min_cluster_size: _Count | None = _option(
        None, "N", "The fewest rows that make a cluster when k is chosen. Default: one row in 100,000, or 8."
    )
    balanced: bool = _option(False, "", "Make the clusters nearly equal in size, or in weight. It needs -k.")
    method: str | None = _option(
        None, "NAME", f"A strategy and an algorithm on Gaussian kernels: {', '.join(METHODS)}."
    )
    strategy: Annotated[str, _AnyCase] = _option(
        "auto",
        "NAME",
        "How rows reach the core: auto (the default), exact, rse, sp, online, approx or lloyd.",
    )
    algorithm: Annotated[Any, _AnyCase] = _option("kfcm", "NAME", "The core. Default: kfcm.", "str or Core")
    kernel: Annotated[str | None, _AnyCase] = _option(
        None, "NAME", "The kernel: graph (kfcm's default), rbf, linear, cosine, polynomial or laplacian."
    )
    metric: Annotated[Literal["euclidean", "cosine"], _AnyCase] = _option(
        "euclidean", "NAME", "The distance: euclidean (the default), or cosine, which gives rows unit length."
    )
    m: Annotated[Annotated[float, Field(gt=1, le=10)] | Literal["auto"], _AnyCase] = _option(
        "auto", "M", "The fuzzifier: above 1, or auto (the default).", "float or str"
    )
    gamma: Annotated[Annotated[float, Field(gt=0)] | Literal["auto"], _AnyCase] = _option(
        "auto",
        "GAMMA",
        "The kernel's inverse width, as in exp(-gamma d²), or auto (the default).",
        "float or str",
    )
    params: dict[str, Any] = _option(
        {}, "NAME=VALUE", "An algorithm's own parameter. Repeat it for several.", "dict"
    )
    sample_size: _Count | None = _option(None, "N", "Points in a sample or a coreset.")
    batch_size: _Count | None = _option(None, "N", "New points in each batch of sp and online.")
    landmarks: _Count | None = _option(None, "N", "The most points that a row is compared with.")
    sampling: Annotated[Literal["auto", "uniform", "rare", "progressive", "importance"], _AnyCase] = _option(
        "auto",
        "NAME",
        "How rows are sampled: uniform, rare, progressive or importance. rare fits again on the rows that "
        "a label pass keeps, and is the default for the graph kernel.",
    )
    prototypes: Annotated[Literal["summary", "medoids"], _AnyCase] = _option(
        "summary", "NAME", "What sp and online carry: summary (the default), or medoids as in the papers."
    )
    scale: Annotated[Literal["none", "standard", "robust", "auto", "counts"] | None, _AnyCase] = _option(
        None,
        "HOW",
        "The scaling: none (an array's default), standard, robust, auto, which tames heavy tails, or counts "
        "(the default for raw counts in AnnData). A table's default is auto for the graph kernel, else "
        "standard.",
    )
    all_columns: bool = _option(False, "", "Use categories and timestamps too, but no ids or free text.")
    exclude: Names | None = _option(None, "A,B", "Columns or variables to leave out.")
    should_link: Any = _option(
        None,
        "FILE",
        "A CSV file of row pairs that belong together.",
        "path-like or array-like of shape (n_pairs, 2)",
    )
    should_not_link: Any = _option(
        None,
        "FILE",
        "A CSV file of row pairs that belong apart.",
        "path-like or array-like of shape (n_pairs, 2)",
    )
    known_labels: Any = _option(
        None,
        "FILE",
        "Some rows' classes, by number or name: a CSV file of row,label pairs, or GeoJSON polygons.",
        "path-like, array-like or dict",
    )
    label_column: str | None = _option(
        None, "NAME", "The column, obs column or polygon property of known labels. An empty cell is unknown."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = _option(0, "N", "The seed of all randomness. Default: 0.")

    @field_validator("n_clusters", mode="before")
    @classmethod
    def _parse_range(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() == "auto":
            return None
        if isinstance(value, range) and value and value.step == 1:
            return value[0], value[-1]
        ends = value.split(":") if isinstance(value, str) else value
        ends = list(ends) if isinstance(ends, list | tuple) else [ends]
        return ends * 2 if len(ends) == 1 else ends

    @field_validator("n_clusters")
    @classmethod
    def _check_range(cls, ends: tuple[int, int] | None) -> tuple[int, int] | None:
        low, high = ends or (1, 1)
        if not 1 <= low <= high:
            raise ValueError("give a number from 1, a rising range, or auto")
        if high > MAX_CLUSTERS:
            raise ValueError(f"the limit is {MAX_CLUSTERS:,}")
        if low < high and high > MAX_DENSE_CLUSTERS:
            raise ValueError(f"the limit of a range is {MAX_DENSE_CLUSTERS:,}, so give one number")
        return ends

    @field_validator("algorithm")
    @classmethod
    def _check_algorithm(cls, value: Any) -> Any:
        if isinstance(value, type) or not (isinstance(value, str) or hasattr(value, "accepted_hints")):
            raise ValueError("give a name, or an instance of a subclass of bigfkc.Core")
        for method in METHODS:
            if value == method.lower():
                raise ValueError(f"that is a strategy with its algorithm, so write --method {method}")
        return value

    @property
    def cluster_range(self) -> tuple[int, int]:
        return self.n_clusters or (1, MAX_CHOSEN_CLUSTERS)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        options = super().parse(given)
        if options.top is None and options.cluster_range[0] > MAX_DENSE_CLUSTERS:
            options = options.model_copy(update={"top": _DEFAULT_TOP_OF_MANY})
        if options.method is None:
            return options
        name = {name.lower(): name for name in METHODS}.get(options.method.lower())
        if name is None:
            raise unknown_name("--method", options.method, METHODS)
        implied = dict(zip(("strategy", "algorithm"), METHODS[name], strict=True))
        for key, value in implied.items():
            if key in options.model_fields_set and getattr(options, key) not in (value, "auto"):
                raise InputError(f"--method {name} means {flag(key)} {value}. Leave out one of the two.")
        if options.kernel == "graph" and options.sampling == "auto":  # the papers' sample is uniform
            implied["sampling"] = "uniform"
        return options.model_copy(update={**implied, "method": name, "kernel": options.kernel or "rbf"})


_Cluster = Annotated[int, Field(ge=0)]


def _split_numbers(value: Any) -> list[Any]:
    """Flatten numbers that are given one by one, or in texts with commas."""
    numbers: list[Any] = []
    for item in _as_list(value):
        numbers += item.split(",") if isinstance(item, str) else [item]
    return numbers


def _split_pairs(value: Any, separator: str) -> list[Any]:
    """Return the items of a mapping, or split texts in two at the separator."""
    items = list(value.items()) if isinstance(value, Mapping) else _as_list(value)
    return [item.split(separator, 1) if isinstance(item, str) else item for item in items]


class EditOptions(OutputOptions):
    merge: tuple[tuple[_Cluster, ...], ...] = _option(
        (), "A,B", "Make these one cluster, under the lowest of their numbers. May be repeated."
    )
    split: tuple[tuple[_Cluster, Annotated[int, Field(ge=2)]], ...] = _option(
        (),
        "C[:N]",
        "Divide a cluster along the tree into N parts, 2 by default, with new numbers. May be repeated.",
    )
    drop: Annotated[tuple[_Cluster, ...], BeforeValidator(_split_numbers)] = _option(
        (), "C", "Give a cluster's rows the label -1. May be repeated.", "int or list of int"
    )
    name: tuple[tuple[_Cluster, str], ...] = _option(
        (), "C=TEXT", "Name a cluster; no text removes its name. May be repeated."
    )

    @field_validator("merge", mode="before")
    @classmethod
    def _parse_merges(cls, value: Any) -> Any:
        groups = _as_list(value)
        if groups and isinstance(groups[0], Integral):
            groups = [groups]
        return [_split_numbers(group) for group in groups]

    @field_validator("merge")
    @classmethod
    def _sort_merges(cls, groups: tuple[tuple[int, ...], ...]) -> Any:
        if any(len(set(group)) < 2 for group in groups):
            raise ValueError("give two clusters or more, as in 0,3")
        return tuple(sorted({tuple(sorted(set(group))) for group in groups}))

    @field_validator("split", mode="before")
    @classmethod
    def _parse_splits(cls, value: Any) -> Any:
        splits = [_as_list(pair) for pair in _split_pairs(value, ":")]
        return [[*split, 2] if len(split) < 2 else split for split in splits]

    @field_validator("drop")
    @classmethod
    def _sort_drops(cls, clusters: tuple[int, ...]) -> Any:
        return tuple(sorted(set(clusters)))

    @field_validator("name", mode="before")
    @classmethod
    def _parse_cluster_names(cls, value: Any) -> Any:
        pairs = _split_pairs(value, "=")
        if any(len(_as_list(pair)) != 2 for pair in pairs):
            raise ValueError("give a cluster and its name, as in 3=water")
        if any(isinstance(text, str) and re.search("[\ud800-\udfff]", text) for _, text in pairs):
            raise ValueError("write the name in UTF-8")
        return [(cluster, text.strip() if isinstance(text, str) else text) for cluster, text in pairs]


class DedupeOptions(_InputOptions, OutputOptions):
    similarity: Annotated[Annotated[float, Field(gt=0, le=1)] | Literal["exact"] | None, _AnyCase] = _option(
        None,
        "S|exact",
        "The least cosine of two duplicates, up to 1, or exact for equal rows. Default: 0.95 for a column of "
        "embeddings, --text and --metric cosine, and otherwise exact.",
        "float or str",
    )


class CompareOptions(_InputOptions, Budget):
    with_: Any = _option(
        ...,
        "WHAT",
        "A column, which may end in :day, :week, :month or :year; a .npy file of labels; or another result.",
    )
    level: _Count | None = _option(None, "K", "Compare the tree's cut into K clusters instead.")


class _FileOptions(_InputOptions, Budget):
    layers: Names = _option(
        ("label", "memberships"),
        "A,B",
        "What to write: label, name, memberships, certainty, outlier_score, leaf, map, duplicate_of, or an "
        "output of the model's own. Default: label,memberships.",
    )
    keep: Names | None = _option(
        None, "A,B", "Columns of the input to write too, such as an id, or '*' for all."
    )
    using: Names | None = _option(
        None, "A,B", "Name the clusters that have no given name by these columns, as describe does."
    )


class SampleOptions(_FileOptions):
    n: _Count = _option(
        ..., "N", "How many rows, shared equally among the clusters as far as their sizes allow."
    )
    level: _Count | None = _option(
        None, "K", "Share them among the tree's cut into K clusters instead, and add label_K."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = _option(0, "N", "The seed of the draw. Default: 0.")


class ExportOptions(_FileOptions):
    level: Annotated[tuple[_Count, ...], BeforeValidator(_split_numbers)] = _option(
        (), "K", "Add label_K, the tree's cut into K clusters. May be repeated.", "int or list of int"
    )
    smooth: Annotated[int, Field(ge=1, le=255)] | None = _option(
        None, "N", "On a grid, average the memberships over N x N usable pixels; the labels follow."
    )
    without: Annotated[
        tuple[Annotated[Literal["duplicates", "skipped"], _AnyCase], ...], BeforeValidator(_parse_names)
    ] = _option(
        (),
        "A,B",
        "Rows to leave out: duplicates, which dedupe has found, or skipped, which have the label -1.",
    )
    partition_by: Annotated[Annotated[str, Field(pattern=r"^label(_[1-9]\d*)?$")] | None, _AnyCase] = _option(
        None, "LABEL", "Write Parquet into a folder for each cluster: label, or label_K for the cut into K."
    )


def requested_scheduler(resources: ResourceOptions) -> Any:
    """Return the scheduler that the option or the environment names."""
    return resources.scheduler or os.environ.get("DASK_SCHEDULER_ADDRESS") or "threads"


def accepts_options(options: type[DeclaredOptions]) -> Callable[[Public], Public]:
    """Decorate a public function or estimator whose parameters include these options.

    The options are added to its docstring, and a mistyped keyword of a function becomes an InputError.
    """

    def decorate(public: Public) -> Public:
        parameters = inspect.signature(public).parameters
        public.__doc__ = _document_options(inspect.cleandoc(public.__doc__ or ""), parameters, options)
        if inspect.isclass(public):
            return public

        @wraps(public)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for name in keywords.keys() - parameters.keys():
                raise unknown_name("option", name, parameters)
            return public(*arguments, **keywords)

        return cast(Public, checked)

    return decorate


def _document_options(docstring: str, parameters: Iterable[str], options: type[DeclaredOptions]) -> str:
    """Fill the gaps in the Parameters section from the declarations, in the order of the signature."""
    section = re.search(r"^Parameters\n-+\n(.*?)\n\n", docstring, re.M | re.S)
    if section is None:  # Python's -OO strips docstrings
        return docstring
    written = {entry.split()[0]: entry for entry in re.split(r"\n(?=\S)", section[1])}
    entries = []
    for name in parameters:
        if name in written:
            entries.append(written[name])
            continue
        field: Any = options.model_fields[name]
        text = textwrap.fill(f"{field.description} Flag: `{flag(name)}`.", 100, break_on_hyphens=False)
        entries.append(
            f"{name} : {field.json_schema_extra['type']}, optional\n{textwrap.indent(text, '    ')}"
        )
    return docstring.replace(section[1], "\n".join(entries), 1)
