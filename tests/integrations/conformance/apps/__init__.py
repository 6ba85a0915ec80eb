"""One application for each framework, which its worker command and its producer both import.

Each has ``instrument_app()``, ``send(name, *args)``, which returns the job's id, and
``send_unregistered()``. Where the framework has such a thing, it has ``send_later()``,
``send_retried()`` for a job with one retry, and ``send_dropped()`` for one that is not to run.
``send_unreadable()`` and ``send_unstorable()`` send a job that fails before its function and one
that fails after it, and return the last word of the type of the error.
"""
