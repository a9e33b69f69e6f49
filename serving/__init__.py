"""Publishing a model, and scoring with what was published."""
