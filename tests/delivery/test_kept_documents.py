import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import bigfkc
from bigfkc.storage.export import tables


def test_long_documents_are_exported_in_pieces_beside_their_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PIECE_BYTES", 20_000)
    frame = pd.DataFrame({"a": np.arange(300) % 2 + 0.5, "doc": [f"{i:1000}" for i in range(300)]})
    frame.to_parquet(tmp_path / "in.parquet")
    result = bigfkc.cluster(tmp_path / "in.parquet", tmp_path / "out.zarr", 2, kernel="linear", m=2)
    bigfkc.export(result, file := tmp_path / "out.parquet", keep="doc")
    assert pq.read_metadata(file).num_row_groups >= 10
    table = pd.read_parquet(file)
    assert (table.doc.tolist(), table.label.tolist()) == (frame.doc.tolist(), result.labels[:].tolist())
