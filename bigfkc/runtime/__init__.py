"""Executors, memory and progress: the only package that knows Dask's schedulers."""
