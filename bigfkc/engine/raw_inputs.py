"""What counts, batches and texts add to a source, as the options ask or as a model's steps need."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.encodings.text_model import DEFAULT_MODEL, TextModel
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation.embed import Embed
from bigfkc.errors import InputError
from bigfkc.options import LabelOptions
from bigfkc.storage.blocks import Box
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Source, Texts
from bigfkc.storage.texts import TextSource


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
    from bigfkc.storage.formats.tables.decoding import pa, plain
    from bigfkc.storage.named_columns import named_columns

    layout = column.layout
    (name,) = layout.feature_names or ()
    columns = named_columns(locate(data) if isinstance(data, str | os.PathLike) else data, layout.grid, ())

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
