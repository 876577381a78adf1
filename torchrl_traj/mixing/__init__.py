"""``MixedBuffer``, which draws batches with an exact share from each of several buffers."""
