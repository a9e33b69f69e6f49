"""The training loop, and the run's folder that it can resume from."""
