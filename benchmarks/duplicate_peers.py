"""The peers of `dedupe`: `python -m benchmarks.duplicate_peers NAME EFFORT SIMILARITY INPUT OUTPUT.npy`.

Each reads all the vectors into memory, and saves a flag for each row that it takes for a duplicate.
"""

import sys

import numpy as np
import zarr


def with_faiss(vectors: np.ndarray, similarity: float, n_probes: int) -> np.ndarray:
    import faiss

    n_rows, width = vectors.shape
    n_lists = round(2 * n_rows**0.5)
    index = faiss.IndexIVFFlat(faiss.IndexFlatIP(width), width, n_lists, faiss.METRIC_INNER_PRODUCT)
    index.train(vectors[:: max(1, n_rows // (40 * n_lists))])
    index.add(vectors)
    index.nprobe = n_probes
    starts, _, neighbours = index.range_search(vectors, similarity)
    queries = np.repeat(np.arange(n_rows), np.diff(starts.astype(np.int64)))
    is_duplicate = np.zeros(n_rows, bool)
    is_duplicate[np.maximum(queries, neighbours)[queries != neighbours]] = True
    return is_duplicate


def with_semhash(vectors: np.ndarray, similarity: float, expansion: int) -> np.ndarray:
    from semhash import SemHash

    records = list(map(str, range(len(vectors))))
    effort = {"expansion_add": expansion, "expansion_search": expansion}
    kept = (
        SemHash.from_embeddings(vectors, records, model=None, **effort).self_deduplicate(similarity).selected
    )
    is_duplicate = np.ones(len(vectors), bool)
    is_duplicate[list(map(int, kept))] = False
    return is_duplicate


if __name__ == "__main__":
    name, effort, similarity, source, output = sys.argv[1:]
    rows = zarr.open_array(source, mode="r")[:]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    np.save(
        output, {"faiss": with_faiss, "semhash": with_semhash}[name](rows, float(similarity), int(effort))
    )
