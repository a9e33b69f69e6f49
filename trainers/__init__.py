"""From event logs to a published ranker: readers, the reference model and its training loop."""
