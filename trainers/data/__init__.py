"""Reads finite files, followed files and Python sources, and fits one schema to them."""
