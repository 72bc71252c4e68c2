"""N-dimensional arrays and their containers: Zarr, HDF5, NPY and memory."""
