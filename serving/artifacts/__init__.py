"""Publishes a model as an artifact, and scores with one."""
