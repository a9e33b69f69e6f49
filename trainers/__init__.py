"""A complete trainer built from the library's public names."""
