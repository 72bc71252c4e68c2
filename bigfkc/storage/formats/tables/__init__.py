"""Readers of rows and named columns: CSV, Parquet and frames."""
