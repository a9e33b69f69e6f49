"""Replays a log in event time through several serving systems, and compares them."""
