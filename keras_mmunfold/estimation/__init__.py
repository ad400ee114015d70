"""Estimation of registration, alignment, PSF and noise from the input images."""
