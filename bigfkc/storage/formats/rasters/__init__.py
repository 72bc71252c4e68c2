"""GeoTIFF, JPEG 2000 and VRT through GDAL: single files, scenes of many, and masks."""
