"""Saving and loading. docs/checkpoints.md describes the format."""
