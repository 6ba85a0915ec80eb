"""Marking a deploy."""

import subprocess
import time
from datetime import datetime

from histostore import settings
from histostore.errors import QueryError
from histostore.journal.checks import check_instant
from histostore.names import MAX_NAME_LENGTH, check_name
from histostore.storage.connection import Connection
from histostore.storage.schema.keys import Keys
from histostore.storage.write import marks


def mark_deploy(label: str | None = None, *, at: float | datetime | None = None) -> str:
    """Mark a deploy, now or at ``at``, and return its label.

    The label defaults to the current git commit's short hash and subject. The same label within
    a minute makes no second mark. This writes at once, and raises StoreError if it cannot.
    """
    label = git_label() if label is None else check_name(label, "label").strip()
    instant = time.time() if at is None else check_instant(at)
    if instant < time.time() - marks.MARK_RETENTION_SECONDS:
        raise QueryError(f"at is older than the 90 days for which marks are kept: {at!r}")
    chosen = settings.for_writer()
    if chosen.enabled:
        connection = Connection(chosen)
        try:
            marks.add_mark(
                connection, Keys(chosen.namespace), label, None if at is None else instant
            )
        finally:
            connection.close()
    return label


def git_label() -> str:
    remedy = "Pass a label, or run this inside a git repository that has a commit."
    # A fixed length, so that hosts with different clones agree on the label.
    command = ["git", "log", "-1", "--no-show-signature", "--abbrev=8", "--format=%h %s"]
    try:
        git = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise QueryError(f"No label was given, and git cannot be run. {remedy}") from error
    if git.returncode:
        cause = git.stderr.strip().partition("\n")[0].removeprefix("fatal: ")
        raise QueryError(f"No label was given, and git says: {cause}. {remedy}")
    return git.stdout.strip()[:MAX_NAME_LENGTH]
