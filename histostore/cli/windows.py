"""What a command says about the window of its report."""

from histostore.cli.terminal import Document, format_window


def describe_window(document: Document) -> str:
    notes = " ".join(document["notes"])
    return format_window(document) + (notes and f". {notes}")


def no_runs(document: Document, what: str, remedy: str = "") -> str:
    """Claim that nothing ran only where the store would know."""
    claim = f"The store has no {what}" if document["kept_since"] else f"No {what}"
    return f"{claim} from {describe_window(document).rstrip('.')}. {remedy}".strip()
