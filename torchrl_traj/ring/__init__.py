"""Time order over stored columns, and the one way to read steps."""
