"""The one job of the demo that has several steps, so that its profile has a slow line to show."""

from collections.abc import Callable


def render_invoice(seconds: float, query: Callable[[float], object]) -> None:
    """Each call of `query` stands for a wait for another service."""
    order_seconds, upload_seconds = min(seconds / 3, 0.08), min(seconds / 2, 0.15)
    query(order_seconds)
    for _ in range(12):  # one for each line of the invoice
        query((seconds - order_seconds - upload_seconds) / 12)
    query(upload_seconds)
