"""The package's own exception."""


class StoreError(Exception):
    """Redis could not be reached or refused a command. The text is one line, with no password."""
