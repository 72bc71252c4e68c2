"""Make `COMMIT.tar.xz`: small inputs, and the results that a release gives for them.

Run it with a Python that has that release installed with its `all` extra, pandas, anndata and onnx:

    python -I tests/released/make_results.py 6573aac

An archive records what its release did, so it is made again only to add a case.
"""

import dataclasses
import io
import json
import os
import pkgutil
import runpy
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from importlib import import_module
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import rasterio
import xarray as xr
import zarr
from scipy import sparse

import bigfkc
from bigfkc import values

HERE = Path(__file__).resolve().parent
VERSIONS = {"aef7ff4": "0.1.0", "85d5540": "0.1.0", "6573aac": "0.2.0"}  # the oldest first
ROOT = "{root}"  # stands for the folder that the archive is unpacked in
WRITTEN = 1_700_000_000  # fingerprints hold modification times, and tar keeps whole seconds
LINEAR = {"kernel": "linear"}
CORES = ["mkfcm", "lsl", "rfcmk", "fsc", "kpcm", "wkfca", "adaptive", "kifcm", "it2-mkfcm", "msv", "additive"]
FINISHED = {
    "graph": ("x.zarr", {}),
    "graph-wide": ("wide.npy", {}),
    "sweep": ("table.parquet", {"n_clusters": "2:4"}),
    "sp-top": ("x.zarr", {"method": "spKFCM", "top": 2, "sample_size": 60}),
    "medoids": ("x.zarr", {"method": "oKFCM", "prototypes": "medoids", "batch_size": 40}),
    "approx": ("x.zarr", {"method": "akFCM", "sample_size": 60, "landmarks": 20}),
    "precomputed": ("distances.npy", {"algorithm": "knerf", "kernel": "precomputed"}),
    "hinted": ("x.zarr", {"algorithm": "ss-kfcm", "known_labels": "known.csv"}),
    "csv": ("table.csv", LINEAR | {"columns": "a,b,c", "weights": "w"}),
    "parts": ("parts", LINEAR),
    "geotiff": ("scene.tif", LINEAR),
    "cube": ("cube.zarr", LINEAR),
    "hdf5": ("x.h5", LINEAR),
    **{kernel: ("x.zarr", {"kernel": kernel}) for kernel in ("cosine", "laplacian", "polynomial")},
    **{core: ("x.zarr", {"algorithm": core, "sample_size": 60}) for core in CORES},
}
SINCE_85D5540 = {
    "neighbours": ("roomy.npy", {"n_clusters": "auto"}),
    "neighbours-few-landmarks": ("roomy.npy", {"landmarks": 100}),
    "neighbours-many": ("roomy.npy", {"n_clusters": 40, "top": 3, "metric": "cosine"}),
    "graph-sp": ("x.zarr", {"strategy": "sp", "sample_size": 60}),
    "graph-hinted": ("x.zarr", {"algorithm": "ss-kfcm", "kernel": "graph", "known_labels": "known.csv"}),
    "mixed": ("mixed.parquet", {"columns": "a,b,c,kind,at:hour", "missing": "impute", "scale": "auto"}),
}
SINCE_6573AAC = {
    "neighbours-lists": ("crowd.npy", {"n_clusters": 6, "landmarks": 400}),
    "neighbours-no-lists": ("x.zarr", {"landmarks": 40}),
    "neighbours-projected": ("wide.npy", {"landmarks": 40}),
    "neighbours-flag": ("flagged.npy", {}),
    "classes": ("x.zarr", {"known_labels": "classes.csv"}),
    "batches": ("sites.parquet", {"columns": "a,b,c", "batch": "site"}),
    "counts": ("cells.h5ad", {}),
    "texts": ("texts.parquet", {"text": "body", "embed": "example/words"}),
    "places": ("places.parquet", {"columns": "y:latitude,x:longitude"}),
    "compact": ("roomy.npy", {"n_clusters": 6, "strategy": "lloyd"}),
    "balanced": ("roomy.npy", {"n_clusters": 4, "balanced": True}),
}
DERIVED = {  # since 6573aac: the command, the result that it starts from, its input and its options
    "grown": ("update", "graph", "arrivals.npy", {"grow": True}),
    "batches-updated": ("update", "batches", "new-site.parquet", {}),
    "edited": ("edit", "neighbours", None, {"merge": [0, 1], "split": 2, "drop": 3, "name": "4=oak"}),
    "edited-updated": ("update", "edited", "roomy.npy", {}),
    "aef7ff4-edited": ("edit", "aef7ff4-graph", None, {"merge": [0, 1]}),
    "85d5540-updated": ("update", "85d5540-graph", "arrivals.npy", {"grow": True}),
    # A fitted row may be a landmark, so only other rows show how a model blends its landmarks and means.
    **{
        f"{name}-between": ("predict", name, source, {})
        for name, source in [
            ("neighbours", "roomy-between.npy"),
            ("neighbours-lists", "roomy-between.npy"),
            ("edited", "roomy-between.npy"),
            ("graph-wide", "wide-between.npy"),
            ("neighbours-projected", "wide-between.npy"),
        ]
    },
}
UNFINISHED = {  # and the phase at which each is stopped
    "stopped-sampled": ({"sample_size": 60, "sampling": "importance", **LINEAR}, "fitting"),
    "stopped-condensed": ({"strategy": "sp", "sample_size": 40, **LINEAR}, "folding"),
    "stopped-labelling": ({"sample_size": 90}, "labelling"),
}


class StopIn(bigfkc.Progress):
    def __init__(self, phase):
        self.wanted = phase

    def begin(self, phase, total, done=0):
        self.phase = phase

    def advance(self, steps):
        if self.phase == self.wanted:
            raise KeyboardInterrupt


def since(release):
    """Whether the installed release is this one or a later one."""
    order = list(VERSIONS)
    return order.index(sys.argv[1]) >= order.index(release)


def write_inputs():
    rng = np.random.default_rng(0)
    y = np.arange(120) % 3
    x = (8 * np.eye(3)[y] + rng.standard_normal((120, 3))).astype("float32")
    table = pd.DataFrame(x, columns=list("abc"))
    zarr.create_array("x.zarr", data=x, chunks=(30, 3))
    np.save(
        "wide.npy", (np.repeat(8 * np.eye(3)[y], 40, axis=1) + rng.integers(3, size=(120, 120))).astype("u1")
    )
    np.save("distances.npy", ((x[:45, None] - x[:45]) ** 2).sum(axis=2))
    table.assign(id=np.arange(120), name=[f"row {row}" for row in range(120)]).to_parquet("table.parquet")
    table.assign(w=1 + y).to_csv("table.csv", index=False)
    for year, part in table.groupby(2020 + np.arange(120) // 60):
        Path(f"parts/year={year}").mkdir(parents=True)
        part.to_parquet(f"parts/year={year}/part-0.parquet", index=False)
    Path("known.csv").write_text("row,label\n" + "".join(f"{row},{y[row]}\n" for row in range(6)))
    with h5py.File("x.h5", "w") as file:
        file["x"] = x
    planes = x.T.reshape(3, 10, 12)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 5e6)}
    with rasterio.open("scene.tif", "w", count=3, height=10, width=12, dtype="float32", **place) as raster:
        raster.write(planes)
    bands = {name: (("y", "x"), plane) for name, plane in zip("abc", planes, strict=True)}
    xr.Dataset(bands, {"y": np.arange(10.0), "x": np.arange(12.0)}).to_zarr("cube.zarr", consolidated=False)
    roomy = rng.standard_normal((600, 8)) + 6 * np.eye(8)[np.arange(600) % 6]
    roomy[-10:] += 40
    np.save("roomy.npy", roomy.astype("float32"))
    hours = pd.Timestamp("2020-01-01") + pd.to_timedelta(8 * y + rng.random(120), "h")
    holed = table.a.mask(np.arange(120) % 17 == 0)
    table.assign(a=holed, kind=np.array(["oak", "ash", "elm"])[y], at=hours).to_parquet("mixed.parquet")
    if since("6573aac"):
        write_arrays(x, rng)
        write_raw_inputs(table, y, rng)
    for path in Path().rglob("*"):
        os.utime(path, (WRITTEN, WRITTEN))


def write_arrays(x, rng):
    crowd = rng.standard_normal((1200, 8)) + 6 * np.eye(8)[np.arange(1200) % 6]
    np.save("crowd.npy", crowd.astype("float32"))
    np.save("flagged.npy", np.c_[x, np.arange(120) // 60].astype("float32"))  # the flag tells nothing
    np.save("arrivals.npy", np.r_[x[:60], rng.normal(-20, 1, (60, 3))].astype("float32"))
    for name in ("roomy", "wide"):
        rows, shares = np.load(f"{name}.npy"), np.linspace(0, 0.45, 40)[:, None]
        np.save(f"{name}-between.npy", ((1 - shares) * rows[:40] + shares * rows[1:41]).astype("float32"))


def write_raw_inputs(table, y, rng):
    trees = ["oak", "ash", "elm"]
    Path("classes.csv").write_text("row,label\n" + "".join(f"{row},{trees[y[row]]}\n" for row in range(6)))
    site = np.arange(120) // 60
    table.add(2 * site, axis=0).assign(site=np.array(["north", "south"])[site]).to_parquet("sites.parquet")
    (table - 2).assign(site="west").to_parquet("new-site.parquet")
    counts = rng.poisson(0.3 + 4 * np.repeat(np.eye(3)[y], 40, axis=1))
    anndata.AnnData(sparse.csr_matrix(counts, dtype="float32")).write_h5ad("cells.h5ad")
    towns = np.array([[60, 10], [-17, 180], [-34, 300]])
    places = towns[y] + rng.standard_normal((120, 2))
    pd.DataFrame(places, columns=["y", "x"]).to_parquet("places.parquet")
    topics = np.array([[f"{tree}{number}" for number in range(4)] for tree in trees])
    pd.DataFrame({"body": [" ".join(rng.choice(topics[j], 12)) for j in y]}).to_parquet("texts.parquet")
    write_text_model(topics.ravel().tolist())


def write_text_model(words):
    """As the hub's cache holds it. A folder would be stored by its absolute path, inside a digested model."""
    cached, revision = Path("hub/models--example--words"), "0" * 40
    text_model = runpy.run_path(str(HERE.parent / "text_models.py"))["text_model"]
    text_model(cached / "snapshots" / revision, words)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(revision)
    os.environ.update(HF_HUB_CACHE="hub", HF_HUB_OFFLINE="1")


def copy_graph_of(release):
    """An update or an edit of an earlier release's result holds types that no new fit does."""
    with tempfile.TemporaryDirectory() as folder, tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
        shutil.copytree(f"{folder}/results/graph", f"results/{release}-graph")


def write_derived():
    copy_graph_of("aef7ff4")
    copy_graph_of("85d5540")
    cases = {}
    for name, (command, earlier, source, options) in DERIVED.items():
        cases[name] = {"command": command, "from": earlier, "input": source, "options": options}
        inputs = [source] if source else []
        getattr(bigfkc, command)(f"results/{earlier}", *inputs, f"results/{name}", **options)
        bigfkc.export(f"results/{name}", f"results/{name}.csv")
    return cases


def stored_types():
    if since("6573aac"):  # a type is registered by its module, which no case need have imported
        for module in pkgutil.walk_packages(bigfkc.__path__, "bigfkc."):
            if not module.name.endswith("__main__"):
                import_module(module.name)
    return {
        name: [field.name for field in dataclasses.fields(kind)]
        for name, kind in values._REGISTRY.items()
        if name != kind.__name__  # the others are only bases
    }


def write_results():
    first_release, wanted, cases = not since("85d5540"), dict(FINISHED), {}
    if since("85d5540"):
        wanted |= SINCE_85D5540
    if since("6573aac"):
        wanted |= SINCE_6573AAC
    for name, (source, options) in wanted.items():
        cases[name] = {"input": source, "options": {"n_clusters": 3, **options}}
        bigfkc.cluster(source, f"results/{name}", **cases[name]["options"])
        bigfkc.export(f"results/{name}", f"results/{name}.csv")
    bigfkc.predict("results/graph", "x.zarr", "results/predicted")
    bigfkc.update("results/graph", "x.zarr", "results/updated", decay=0.5)
    if not first_release:
        bigfkc.update("results/sp-top", "x.zarr", "results/refitted")
    derived = write_derived() if since("6573aac") else {}
    import_module("bigfkc.strategies.plan" if first_release else "bigfkc.engine.plan")._BLOCK_ROWS = 30
    stopped = {}
    for name, (options, phase) in UNFINISHED.items():
        stopped[name] = {"input": "x.zarr", "options": {"n_clusters": 3, **options}}
        bigfkc.cluster("x.zarr", f"results/{name}-whole", 3, **options)
        phase = "fitting" if phase == "folding" and not first_release else phase  # it has a single batch
        with suppress(KeyboardInterrupt):
            bigfkc.cluster("x.zarr", f"results/{name}", 3, workers=1, progress=StopIn(phase), **options)
    listed = {"finished": cases, "derived": derived, "unfinished": stopped, "types": stored_types()}
    Path("cases.json").write_text(json.dumps(listed))


def pack(archive):
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            content = path.read_bytes()
            if path.name == "zarr.json":
                content = content.replace(bytes(Path.cwd()), ROOT.encode())
            assert bytes(Path.cwd()) not in content, path
            member = tarfile.TarInfo(path.as_posix())
            member.size, member.mtime = len(content), WRITTEN
            packed.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    installed = "site-packages" in bigfkc.__file__
    assert installed and bigfkc.__version__ == VERSIONS[sys.argv[1]], "this is not the release"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        write_results()
        pack(HERE / f"{sys.argv[1]}.tar.xz")
