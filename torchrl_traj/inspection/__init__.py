"""``describe`` and ``plot``."""
