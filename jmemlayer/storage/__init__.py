"""Folders that appear whole or not at all, and the table checkpoints stored in them."""
