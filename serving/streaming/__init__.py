"""Keeps predictors up to date with a model that is being trained."""
