"""Which steps a plan asks for, each fitted to the outcome of those before it."""

from bigfkc.encodings.table import Encoding
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.preparation.correct import Correct
from bigfkc.engine.preparation.embed import Embed
from bigfkc.engine.preparation.encode import Encode
from bigfkc.engine.preparation.normalise import COUNT_COMPONENTS, Normalise
from bigfkc.engine.preparation.project import Project
from bigfkc.engine.preparation.scale import Scale
from bigfkc.engine.preparation.step import dense, spans
from bigfkc.engine.preparation.unit_length import UnitLength
from bigfkc.engine.reading import Usable, stacked
from bigfkc.storage.source import Layout


def unfitted_preparation(layout: Layout) -> Preparation:
    """The steps that need no rows."""
    return Preparation((Embed(layout.texts.column, layout.texts.model),) if layout.texts else ())


def fitted_preparation(plan: Plan, layout: Layout, rows: Usable, *, unit: bool) -> Preparation:
    """`rows` stand for the data."""
    chain, values, shares = unfitted_preparation(layout), rows.values, rows.weights / rows.weights.sum()
    if plan.counts:
        chain = chain.then(normalise := Normalise.fitted(values, shares))
        values = stacked([normalise(values[span]) for span in spans(values)])
        project = Project.fitted(values, shares, Scale.standard(values, shares), COUNT_COMPONENTS)
        chain = chain.then(project.above_noise(values, shares))
    elif plan.encoded_scale:
        encoding = Encoding.fitted(layout, dense(values), rows.weights, rows.numbers, plan.encoded_scale)
        chain = chain.then(Encode(encoding))
    standard = plan.standard and not plan.encoded_scale  # an encoding scales its own numbers
    if plan.project and not plan.counts:
        values = chain(values) if chain.steps else values
        if standard:
            scale = Scale.standard(values, shares)
        else:  # a direction is measured from the origin, so centring would change it
            scale = Scale.unchanged(values.shape[1]) if unit else Scale.centring(values, shares)
        chain = chain.then(Project.fitted(values, shares, scale))
    elif standard and not plan.counts:
        chain = chain.then(Scale.standard(values, shares))
    if layout.batches:  # it has no offsets yet: they take a sample of their own
        chain = (chain.then(UnitLength()) if unit else chain).then(Correct(layout.batches.column))
    return chain.then(UnitLength()) if unit else chain
