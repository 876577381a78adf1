"""Batches with an exact share from each of several buffers."""
