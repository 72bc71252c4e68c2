"""Executors, the memory budget and progress. This is the only package that knows Dask's schedulers."""
