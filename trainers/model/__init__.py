"""The reference ranker, its batches and its jitted steps."""
