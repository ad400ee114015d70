"""Images, grids, value ranges, nodata and resampling, on NumPy arrays."""
