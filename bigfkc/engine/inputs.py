"""Opening an input as the options ask, or as a fitted model needs it: with counts, batches or texts."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigfkc.encodings.text_model import DEFAULT_MODEL, TextModel
from bigfkc.engine.counts import skip_empty_rows
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import Correct, Embed, Normalise, Preparation
from bigfkc.engine.scan import make_cluster_lister
from bigfkc.errors import InputError, join_names
from bigfkc.options import LabelOptions
from bigfkc.runtime.executor import log
from bigfkc.storage.batches import recount_batches, with_batches
from bigfkc.storage.blocks import Box
from bigfkc.storage.dataset import with_genes_of_model, with_mask
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.base import Digest, use_lister, with_retries
from bigfkc.storage.row_codes import RowCodes, choose_tiling
from bigfkc.storage.source import Conventions, Selection, Source, Texts
from bigfkc.storage.texts import TextSource
from bigfkc.values import Array

RowTest = Callable[[Box], Array]  # flags the rows of a box, and must be given the boxes in order


def open_input(
    data: Any,
    options: LabelOptions,
    kinds: dict[str, str] | None = None,
    conventions: Conventions | None = None,
) -> Source:
    """Open an input for a new fit."""
    source = _open_features(data, options, kinds, conventions)
    source = source.with_layout(as_counts=_is_taken_as_counts(source, options))
    return _attach_batches(data, source, options)


def open_matching_input(
    data: Any,
    alike: LabelOptions,
    given: LabelOptions,
    fitted: Fitted,
    conventions: Conventions | None = None,
) -> tuple[Source, LabelOptions]:
    """Open new rows for a model. Return the source, and the options that opened it.

    `given` holds the user's options, and `alike` those that name the model's columns, in its order.
    """
    embed = fitted.preparation.find_step(Embed)
    columns = {}
    for name, step in (("batch", fitted.preparation.find_step(Correct)), ("text", embed)):
        if getattr(given, name) and not step:
            raise InputError(
                f"The model was fitted without --{name}. Leave it out, or cluster again with it."
            )
        columns[name] = step and (getattr(given, name) or step.column)
    alike, given = alike.model_copy(update=columns), given.model_copy(update=columns)

    normalise = fitted.preparation.find_step(Normalise)
    open_with = partial(_open_features, data, conventions=conventions, embed=embed)
    try:
        source, options = _open_fitted_features(open_with, alike, given, fitted)
    except InputError:
        # A model of counts also takes other genes than its own, and matches them by name.
        has_other_columns = given.columns and given.columns != alike.columns
        if not (normalise and fitted.feature_names) or has_other_columns:
            raise
        options = alike.model_copy(update={"columns": None})
        source = open_with(options, None)
        if not source.layout.feature_names:
            raise
        source = with_genes_of_model(source, fitted.feature_names, normalise.genes)
    if normalise:
        source = skip_empty_rows(_mark_as_counts(source, fitted.plan), fitted.preparation)
    if fitted.preparation.encoding and fitted.preparation.encoding.has_missing_levels:
        source = source.with_layout(has_missing_levels=True)
    return _attach_batches(data, source, options), options


def move_text_model(fitted: Fitted, place: dict[str, Any]) -> Fitted:
    """Return the fit with its text model at the `place` where that has since been found."""
    steps = [
        replace(step, model=replace(step.model, **place)) if isinstance(step, Embed) else step
        for step in fitted.preparation.steps
    ]
    return replace(fitted, preparation=Preparation(tuple(steps)))


def narrow_rows(
    data: Any, source: Source, options: LabelOptions, more_tests: Mapping[str, RowTest] | None = None
) -> Source:
    """Leave out, as a mask does, the rows that fail `--where` or a further test, which its key describes."""
    tests: dict[str, RowTest] = {}
    library_bytes = 0
    for text in options.where or ():
        from bigfkc.storage.columns import open_column
        from bigfkc.storage.conditions import Condition

        condition = Condition.parse(text)
        column = open_column(data, build_selection(options), source.layout, condition.column, "--where")
        tests[f"--where {text!r}"] = condition.make_test(column)
        library_bytes = column.library_bytes
    tests |= more_tests or {}
    if not tests:
        return source

    def passes_all(box: Box) -> Array:
        return np.all([test(box) for test in (source.read_mask, *tests.values())], axis=0)

    inside = RowCodes.from_function(choose_tiling(source.layout), passes_all, bool)
    return recount_batches(with_mask(source, inside, f"meet {' and '.join(tests)}", library_bytes))


def build_selection(
    options: LabelOptions, kinds: dict[str, str] | None = None, conventions: Conventions | None = None
) -> Selection:
    """Return the options that choose rows and features, in the form that the storage layer takes."""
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


def _open_features(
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
    with use_lister(make_cluster_lister(options)):
        source = with_retries(open_source)(
            data, build_selection(options, kinds, conventions), weights=weights
        )
    if options.text:
        model = embed.model.locate(options.embed) if embed else TextModel.open(options.embed or DEFAULT_MODEL)
        source = _open_texts(data, source, model, is_new_fit=embed is None)
    for note in source.layout.notes:
        log.info(note)
    return source.with_layout(keeps_missing=True) if options.missing == "impute" else source


def _attach_batches(data: Any, source: Source, options: LabelOptions) -> Source:
    return with_batches(data, source, build_selection(options), options.batch) if options.batch else source


def _open_fitted_features(
    open_with: Callable[..., Source], alike: LabelOptions, given: LabelOptions, fitted: Fitted
) -> tuple[Source, LabelOptions]:
    """Open the features that the model was fitted on, or refuse an input that lacks them."""
    if given.missing == "impute" and not fitted.imputes:
        raise InputError(
            "The model was fitted without --missing impute. Fit it again, or use --missing skip."
        )
    names = fitted.feature_names
    kinds = fitted.kinds
    if names and alike.columns and len(names) == len(alike.columns):
        kinds = {new: kinds[old] for new, old in zip(alike.columns, names, strict=True) if old in kinds}
    try:
        source, options = open_with(alike, kinds), alike
    except InputError as error:
        if alike.text:
            raise
        source, options = _open_other_format(open_with, alike, given, names, kinds, error)

    layout = source.layout
    has_same_kinds = [kind for kind in layout.kinds or () if kind != "number"] == list(fitted.kinds.values())
    has_same_kinds |= layout.kinds is None and not fitted.needs_table
    if layout.n_features != fitted.n_features or not has_same_kinds:
        described = (f"{n}, a {fitted.kinds[n]}" if n in fitted.kinds else n for n in names or ())
        features = f" ({join_names(described)})" if names else ""
        raise InputError(
            f"The model was fitted on {fitted.n_features} features{features}, but {layout.name} has "
            f"{layout.n_features}{'' if has_same_kinds else ' of other kinds'}. "
            "Choose the same ones with --columns, --array or --feature-dim."
        )
    return source, options


def _open_other_format(
    open_with: Callable[..., Source],
    alike: LabelOptions,
    given: LabelOptions,
    names: tuple[str, ...] | None,
    kinds: dict[str, str],
    error: InputError,
) -> tuple[Source, LabelOptions]:
    """Open an input of another form than the fitted one, or else raise `error`.

    It may be a table of the columns that were inside a store, such as `obs`, or an array without names.
    """
    if alike.columns and alike.array != given.array:
        options = alike.model_copy(update={"array": given.array, "feature_dim": given.feature_dim})
        with suppress(InputError):
            source = open_with(options, kinds)
            if source.layout.kinds is not None:
                return source, options
    with suppress(InputError):
        source = open_with(given, None if kinds else {})
        if not names or source.layout.feature_names in (None, names):
            return source, given
    raise error from None


def _is_taken_as_counts(source: Source, options: LabelOptions) -> bool:
    layout = source.layout
    scale = getattr(options, "scale", None)
    if scale == "counts" and (layout.is_mixed or options.missing == "impute" or options.text):
        raise InputError(
            "--scale counts takes columns of counts alone. Leave out categories, times, places, --text and "
            "--missing impute, or use another --scale."
        )
    as_given = options.missing == "impute" or getattr(options, "kernel", None) == "precomputed"
    return scale == "counts" or (scale is None and bool(layout.holds_counts) and not as_given)


def _mark_as_counts(source: Source, plan: Plan) -> Source:
    """Take new rows as counts. Refuse any that are normalised already, which would get wrong labels."""
    was_automatic = any(choice.name == "scale" for choice in plan.choices)
    if was_automatic and source.layout.holds_counts is False:
        raise InputError(
            f"The model was fitted on raw counts, but {source.layout.name} does not hold integers. Give its "
            "counts with --array. If these are counts that were corrected, round them."
        )
    return source.with_layout(as_counts=True)


def _fingerprint_model(model: TextModel) -> Digest:
    """Return the model's digest, which also matches what release 0.2.0 stored for the same vectors."""
    digest = Digest(model.digest)
    if model.is_read_as_released:
        digest.with_litter = model.revision  # A revision also covers files that are not used.
    return digest


def _open_texts(data: Any, column: Source, model: TextModel, *, is_new_fit: bool) -> Source:
    """Return a source of embeddings. `column` is the input with the texts as its only feature."""
    from bigfkc.storage.columns import open_named_columns
    from bigfkc.storage.formats.decoding import cast_to_text, unwrap_cells

    layout = column.layout
    (name,) = layout.feature_names or ()
    columns = open_named_columns(data, layout.grid, ())

    def open_reader() -> Callable[[Box], list[str]]:
        read = columns.open_reader([name], model.max_characters)
        return lambda box: cast_to_text(unwrap_cells(read(box)[name])).fill_null("").to_pylist()

    notes = [f"Embedding the column {name} with {model.name}."]
    if not model.poolings:
        notes.append(f"{model.name} does not say how its tokens are pooled, so their mean is taken.")
    embedded_layout = replace(
        layout,
        n_features=model.width,
        dtype=np.dtype(np.float32),
        chunks=(1,),
        feature_names=None,
        kinds=None,
        default_scale="none",
        notes=tuple(notes),
        warnings=(),
        fingerprint=layout.fingerprint | {"embed": _fingerprint_model(model)},
        library_bytes=layout.library_bytes + model.library_bytes + columns.read_bytes([name]),
        texts=Texts(name, model, open_reader, is_new_fit),
    )
    return TextSource(embedded_layout, column)
