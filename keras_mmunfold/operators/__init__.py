"""The forward model of a sensor: PSF, downsampling and degradation."""
