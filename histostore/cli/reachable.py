"""The check with which long-running commands begin."""

from histostore.cli.terminal import warn
from histostore.errors import StoreError
from histostore.settings import Settings
from histostore.storage.connection import Connection


def warn_if_unreachable(settings: Settings) -> None:
    """Show a wrong URL at once, yet do not fail: Redis may only be starting later than we are."""
    connection = Connection(settings)
    try:
        with connection.explaining_errors():
            connection.client.ping()
    except StoreError as error:
        warn(str(error))
    finally:
        connection.close()
