"""Hindsight goals: how they are described, and what a new goal changes in a batch."""
