"""Opening an input as the options ask, or as a fitted model needs it: with counts, batches or texts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigfkc.encodings.text_model import DEFAULT_MODEL, TextModel
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import Correct, Embed, Normalise
from bigfkc.engine.scan import cluster_lister
from bigfkc.errors import InputError, listing
from bigfkc.options import LabelOptions
from bigfkc.runtime.executor import log
from bigfkc.storage.batches import with_batches
from bigfkc.storage.blocks import Box
from bigfkc.storage.dataset import with_genes_of_model
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.base import listing_by, retried
from bigfkc.storage.source import Conventions, Selection, Source, Texts
from bigfkc.storage.texts import TextSource


def selection_for(
    options: LabelOptions, kinds: dict[str, str] | None = None, conventions: Conventions | None = None
) -> Selection:
    conventions = conventions or Conventions()
    return Selection(
        options.array,
        options.columns,
        options.feature_dim,
        options.weights if isinstance(options.weights, str) else None,
        mask=options.mask,
        all_columns=getattr(options, "all_columns", False),
        exclude=getattr(options, "exclude", None) or (),
        kinds=kinds,
        label_column=getattr(options, "label_column", None),
        batch=options.batch,
        text=options.text,
        nodata=options.nodata,
        conventions=replace(conventions, absent_chunks=options.absent_chunks or conventions.absent_chunks),
    )


def source_for(
    data: Any,
    options: LabelOptions,
    kinds: dict[str, str] | None = None,
    conventions: Conventions | None = None,
) -> Source:
    source = _features(data, options, kinds, conventions)
    return _batched(data, source.described(as_counts=takes_counts(source, options)), options)


def _features(
    data: Any,
    options: LabelOptions,
    kinds: dict[str, str] | None,
    conventions: Conventions | None,
    embed: Embed | None = None,
) -> Source:
    if options.embed and not options.text:
        raise InputError("--embed names a model for texts. Name their column with --text.")
    if options.text and options.missing == "impute":
        raise InputError("An empty text cannot be imputed. Use --missing skip.")
    weights = None if isinstance(options.weights, str) else options.weights
    with listing_by(cluster_lister(options)):
        source = retried(open_source)(data, selection_for(options, kinds, conventions), weights=weights)
    if options.text:
        source = text_source(data, source, text_model(options.embed, embed))
    for note in source.layout.notes:
        log.info(note)
    return source.described(keeps_missing=True) if options.missing == "impute" else source


def _batched(data: Any, source: Source, options: LabelOptions) -> Source:
    return with_batches(data, source, selection_for(options), options.batch) if options.batch else source


def matching_source(
    data: Any,
    alike: LabelOptions,
    given: LabelOptions,
    fitted: Fitted,
    conventions: Conventions | None = None,
) -> tuple[Source, LabelOptions]:
    """New rows for a model, and the options that found them. `alike` names the columns, in its order."""
    columns = {}
    for name, step in (("batch", fitted.preparation.step(Correct)), ("text", fitted.preparation.step(Embed))):
        if getattr(given, name) and not step:
            raise InputError(
                f"The model was fitted without --{name}. Leave it out, or cluster again with it."
            )
        columns[name] = step and (getattr(given, name) or step.column)
    alike, given = (options.model_copy(update=columns) for options in (alike, given))
    counts = fitted.preparation.step(Normalise)
    opened = partial(_features, data, conventions=conventions, embed=fitted.preparation.step(Embed))
    try:
        source, options = _same_features(opened, alike, given, fitted)
    except InputError:
        if not (counts and fitted.feature_names) or alike.columns != (given.columns or alike.columns):
            raise
        options = alike.model_copy(update={"columns": None})
        if not (source := opened(options, None)).layout.feature_names:
            raise
        source = with_genes_of_model(source, fitted.feature_names, counts.genes)
    return _batched(data, as_new_counts(source, fitted.plan) if counts else source, options), options


def _same_features(
    opened: Callable[..., Source], alike: LabelOptions, given: LabelOptions, fitted: Fitted
) -> tuple[Source, LabelOptions]:
    names, kinds = fitted.feature_names, fitted.kinds
    if given.missing == "impute" and not fitted.imputes:
        raise InputError(
            "The model was fitted without --missing impute. Fit it again, or use --missing skip."
        )
    if names and alike.columns and len(names) == len(alike.columns):
        kinds = {new: kinds[old] for new, old in zip(alike.columns, names, strict=True) if old in kinds}
    try:
        source, options = opened(alike, kinds), alike
    except InputError as fault:
        if alike.text:
            raise
        source, options = _of_another_kind(opened, alike, given, names, kinds, fault)
    layout = source.layout
    same_kinds = [kind for kind in layout.kinds or () if kind != "number"] == list(fitted.kinds.values())
    same_kinds |= layout.kinds is None and not fitted.needs_table
    if layout.n_features != fitted.n_features or not same_kinds:
        known = (
            f" ({listing(f'{n}, a {fitted.kinds[n]}' if n in fitted.kinds else n for n in names)})"
            if names
            else ""
        )
        raise InputError(
            f"The model was fitted on {fitted.n_features} features{known}, but {layout.name} has "
            f"{layout.n_features}{'' if same_kinds else ' of other kinds'}. "
            "Choose the same ones with --columns, --array or --feature-dim."
        )
    return source, options


def _of_another_kind(
    opened: Callable[..., Source],
    alike: LabelOptions,
    given: LabelOptions,
    names: tuple[str, ...] | None,
    kinds: dict[str, str],
    fault: InputError,
) -> tuple[Source, LabelOptions]:
    """A table with the columns that were inside a store, such as `obs`; or an array that has no names."""
    if alike.columns and alike.array != given.array:
        options = alike.model_copy(update={"array": given.array, "feature_dim": given.feature_dim})
        with suppress(InputError):
            if (source := opened(options, kinds)).layout.kinds is not None:
                return source, options
    with suppress(InputError):
        source = opened(given, None if kinds else {})
        if not names or source.layout.feature_names in (None, names):
            return source, given
    raise fault from None


def takes_counts(source: Source, options: LabelOptions) -> bool:
    layout, scale = source.layout, getattr(options, "scale", None)
    if scale == "counts" and (layout.is_mixed or options.missing == "impute" or options.text):
        raise InputError(
            "--scale counts takes columns of counts alone. Leave out categories, times, places, --text and "
            "--missing impute, or use another --scale."
        )
    as_given = options.missing == "impute" or getattr(options, "kernel", None) == "precomputed"
    return scale == "counts" or (scale is None and layout.holds_counts and not as_given)


def as_new_counts(source: Source, plan: Plan) -> Source:
    """For a model of counts. Values that are normalised already would be labelled without any sign of it."""
    layout, by_default = source.layout, any(choice.name == "scale" for choice in plan.choices)
    doubt = (
        f"The model was fitted on raw counts, but {layout.name} does not hold integers. If it is normalised "
        "already, give its counts with --array."
    )
    unlike = by_default and layout.row_names is not None and not layout.holds_counts
    return source.described(as_counts=True, warnings=(*layout.warnings, *[doubt] * unlike))


def text_model(name: str | None, step: Embed | None) -> TextModel:
    """The one that is named. A fitted step's own may have moved, but must not have changed."""
    if step is None:
        return TextModel.named(name or DEFAULT_MODEL)
    model = TextModel.named(name or step.model.name, step.model.revision)
    if model.revision != step.model.revision:
        raise InputError(
            f"The clusters were fitted with {step.model.name} at revision {step.model.revision}, and "
            f"{model.name} differs from that. Give that model to --embed, or cluster the texts again."
        )
    return model


def text_source(data: Any, column: Source, model: TextModel) -> Source:
    """`column` is the input with the texts as its only feature."""
    from bigfkc.storage.columns import named_columns
    from bigfkc.storage.formats.decoding import pa, plain

    layout = column.layout
    (name,) = layout.feature_names or ()
    columns = named_columns(data, layout.grid, ())

    def reader() -> Callable[[Box], list[str]]:
        read = columns.reader([name], model.most_characters)
        return lambda box: plain(read(box)[name]).cast(pa.string()).fill_null("").to_pylist()

    unstated = f"{model.name} does not say how its tokens are pooled, so their mean is taken."
    described = replace(
        layout,
        n_features=model.width,
        dtype=np.dtype(np.float32),
        chunks=(1,),
        feature_names=None,
        kinds=None,
        default_scale="none",
        notes=(f"Embedding the column {name} with {model.name}.", *[unstated] * (not model.poolings)),
        warnings=(),
        fingerprint=layout.fingerprint | {"embed": model.revision},
        library_bytes=layout.library_bytes + model.library_bytes + columns.read_bytes([name]),
        texts=Texts(name, model, reader),
    )
    return TextSource(described, column)
