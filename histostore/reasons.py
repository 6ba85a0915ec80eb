"""Why a worker ended. Journals store a reason as its position, so only append."""

SHUTDOWN = "shutdown"
CRASHED = "crashed"
STOP_TIMEOUT = "stop_timeout"
_RECYCLING_REASONS = ("memory", "max_jobs", "max_time", "timeout", "lost_connection")
EXIT_REASONS = (*_RECYCLING_REASONS, SHUTDOWN)
RESTART_REASONS = (*_RECYCLING_REASONS, CRASHED, STOP_TIMEOUT)
