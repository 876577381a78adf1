"""The format of saved state, and the folders that hold it. Any part of the package may use them."""
