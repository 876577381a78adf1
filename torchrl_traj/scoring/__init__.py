"""The code behind ``refresh``, which computes values and advantages with the current model."""
