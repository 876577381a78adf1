"""Saves and loads buffers. The manual's page on checkpoints describes the format."""
