"""The Flax layers, their row optimizers, and the commit that applies their writes."""
