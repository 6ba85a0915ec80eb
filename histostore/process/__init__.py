"""The runtime and the sender of one process."""
