"""Make `COMMIT.tar.xz`: small inputs, and the results that a release gives for them.

Run it with a Python that has that release installed with its `all` extra:

    python -I tests/released/make_results.py 85d5540

An archive records what its release did, so it is made again only to add a case.
"""

import dataclasses
import io
import json
import os
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import rasterio
import xarray as xr
import zarr

import bigfkc
from bigfkc import values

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
    for path in Path().rglob("*"):
        os.utime(path, (WRITTEN, WRITTEN))


def write_results(first_release):
    cases = {}
    for name, (source, options) in (FINISHED if first_release else FINISHED | SINCE_85D5540).items():
        cases[name] = {"input": source, "options": {"n_clusters": 3, **options}}
        bigfkc.cluster(source, f"results/{name}", **cases[name]["options"])
        bigfkc.export(f"results/{name}", f"results/{name}.csv")
    bigfkc.predict("results/graph", "x.zarr", "results/predicted")
    bigfkc.update("results/graph", "x.zarr", "results/updated", decay=0.5)
    if not first_release:
        bigfkc.update("results/sp-top", "x.zarr", "results/refitted")
    import_module("bigfkc.strategies.plan" if first_release else "bigfkc.engine.plan")._BLOCK_ROWS = 30
    stopped = {}
    for name, (options, phase) in UNFINISHED.items():
        stopped[name] = {"input": "x.zarr", "options": {"n_clusters": 3, **options}}
        bigfkc.cluster("x.zarr", f"results/{name}-whole", 3, **options)
        phase = "fitting" if phase == "folding" and not first_release else phase  # it has a single batch
        with suppress(KeyboardInterrupt):
            bigfkc.cluster("x.zarr", f"results/{name}", 3, workers=1, progress=StopIn(phase), **options)
    types = {
        name: [field.name for field in dataclasses.fields(kind)]
        for name, kind in values._REGISTRY.items()
        if name != kind.__name__  # the others are only bases
    }
    Path("cases.json").write_text(json.dumps({"finished": cases, "unfinished": stopped, "types": types}))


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
    assert bigfkc.__version__ == "0.1.0" and "site-packages" in bigfkc.__file__, "this is not the release"
    target = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        write_results(sys.argv[1] == "aef7ff4")
        pack(target)
