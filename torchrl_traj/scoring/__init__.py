"""``refresh``: scoring stored steps again with the current model."""
