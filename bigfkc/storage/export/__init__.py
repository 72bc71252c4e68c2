"""Writing a result as Parquet, CSV or GeoTIFF."""
