"""The readers of file formats, each of which turns an input into a `Source` of rows.

`recognise` tells which format a path holds, and `storage.inputs` then imports only the reader that it needs.

- Arrays: `arrays` (NumPy, Dask and .npy), `zarr_arrays` and `hdf5` open an array or a tree of arrays.
  `labelled` chooses arrays and axes, `gridded` reads them as rows, and `cf_conventions` unpacks their values.
- Single cells: `annotated` reads AnnData, and `sparse` reads CSR and CSC matrices.
- Tables: `column_roles` chooses the features, and `decoding` turns Arrow cells into numbers. `table` scans
  the files of `delimited` (CSV) and `parquet` (with `parquet_file`). `frames` reads pandas and polars,
  and `dask_frames` Dask's.
- Rasters: `gdal` opens a file, `raster_file` reads its bands, `scene` joins files into one array, and `masks`
  draws masks and polygons on a grid.
"""
