"""Puts a buffer's stored columns in time order, and reads steps from them into batches."""
