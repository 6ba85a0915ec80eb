"""The runtime and the sender of one process."""

from histostore.process import hooks  # noqa: F401 - it installs them
