"""Sources and the result store: the only package that knows Zarr or any file format."""
