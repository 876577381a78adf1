"""Samplers that know where episodes end and where the write head is."""
