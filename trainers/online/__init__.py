"""The online system: the model interface, the pool, the one training loop, and recovery."""
