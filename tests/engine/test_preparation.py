"""The chain of steps against the plain formula, and the forms that earlier releases stored."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import bigfkc.engine.fitted  # noqa: F401
from bigfkc.engine.preparation import Preparation, Project, Scale
from bigfkc.values import flatten, rebuild


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("projected", [False, True])
def test_a_released_preparation_becomes_steps_that_follow_its_formula(rng, projected, unit):
    rows, offset, factor = rng.normal(size=(20, 6)), rng.normal(size=6), rng.uniform(1, 2, size=6)
    components = rng.normal(size=(6, 2)).astype(np.float32) if projected else None
    document, arrays = flatten({"offset": offset, "factor": factor, "components": components, "unit": unit})
    chain = rebuild({"type": "preparation", "fields": document["items"]}, arrays)
    expected = (rows - offset) * factor @ (components if projected else np.eye(6))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True) if unit else 1
    for given in (rows, scipy.sparse.csr_array(rows)):
        assert_allclose(rebuild(*flatten(chain))(given), expected, atol=1e-5)


def test_rows_in_a_few_dimensions_come_back_from_their_projection(rng):
    rows = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 300)) + 5
    shares = np.full(40, 1 / 40)
    chain = Preparation().with_step(Project.fit(rows, shares, Scale.fit_standard(rows, shares)))
    assert_allclose(chain.inverse_transform(chain(rows)), rows, atol=1e-3)
