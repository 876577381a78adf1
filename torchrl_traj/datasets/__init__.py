"""Whole episodes: loading them, choosing among them, and figures about them."""
