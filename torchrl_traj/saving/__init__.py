"""The format of saved state, and the folders that hold it. Any room may use these."""
