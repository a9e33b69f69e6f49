"""Turns raw IDs and values into the keys and tokens that a model takes."""
