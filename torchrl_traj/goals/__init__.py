"""Hindsight goals."""
