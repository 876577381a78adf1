"""The boundary rule, and time order over a storage. Everything here is internal but ``Keys``."""
