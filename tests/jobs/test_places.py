"""Latitudes and longitudes on the sphere."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.encodings.columns import Place
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import Selection


def test_a_degree_of_longitude_shrinks_towards_the_pole():
    rows = np.array([[0, 0], [0, 1], [60, 179.5], [60, -179.5]])
    place = Place.fit(np.arange(2), rows, np.ones(4), "none")
    points = place.encode(rows)
    assert_allclose(np.linalg.norm(points[::2] - points[1::2], axis=1), [1, 0.5], atol=1e-4)
    assert_allclose(place.decode(points), rows, atol=1e-9)


@pytest.mark.parametrize("columns", [None, "Lat:latitude,LON:longitude"])
def test_a_town_on_the_180th_meridian_is_one_cluster(columns, tmp_path, rng):
    town = np.arange(200) % 2
    east = (rng.normal(180 - 10 * town, 0.3) + 180) % 360 - 180
    frame = pd.DataFrame({"Lat": rng.normal(-17, 0.3, 200), "LON": east})
    found = bigfkc.cluster(frame, tmp_path / "fit", 2, kernel="linear", columns=columns)
    assert adjusted_rand_score(town, found.labels[:]) == 1
    assert abs(found.report["feature_means"][found.labels[0]][1]) > 179.8
    trait = bigfkc.describe(found, input=frame)["clusters"][found.labels[0]]["traits"][0]
    assert trait["direction"] == "middling"
    assert_allclose(np.mod(trait["quartiles"], 360), [179.8, 180, 180.2], atol=0.1)
    for name, rows in (("frame", frame), ("array", frame.to_numpy())):
        assert_array_equal(bigfkc.predict(found, rows, tmp_path / name).labels[:], found.labels[:])
    with pytest.raises(bigfkc.InputError, match="latitude is -999"):
        bigfkc.predict(found, frame.assign(Lat=-999.0), tmp_path / "wrong")


@pytest.mark.parametrize(
    ("north", "selection"),
    [(95.0, Selection()), (5.0, Selection(columns=("lat:number", "lon"))), (5.0, Selection(kinds={}))],
)
def test_names_alone_do_not_make_a_place(north, selection):
    frame = pd.DataFrame({"lat": [1.5, north], "lon": [2.5, 3.5]})
    assert open_source(frame, selection).layout.kinds == ("number", "number")
