"""``describe`` and ``plot``, which show what a rollout or a buffer holds."""
