"""Mosaic GPU kernels of the table."""
