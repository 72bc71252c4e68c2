"""Rows on a grid with coordinates: cubes and rasters."""
