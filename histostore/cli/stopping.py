"""How long-running commands learn that they should end."""

import signal
import time
from types import FrameType

_POLL_SECONDS = 0.1


class StopRequest:
    """Turns Ctrl-C, SIGTERM and a closed terminal into a flag, so no clean-up is cut short.

    A ``threading.Event`` will not do: a handler that sets it can deadlock with its ``wait``.
    """

    def __init__(self) -> None:
        self.made = False
        signal.signal(signal.SIGINT, self._make)
        signal.signal(signal.SIGTERM, self._make)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Respect nohup.
            signal.signal(signal.SIGHUP, self._make)

    def _make(self, signal_number: int, frame: FrameType | None) -> None:
        self.made = True

    def wait(self, seconds: float = _POLL_SECONDS) -> bool:
        """Pause for this long or until a request is made, and say whether to stop."""
        deadline = time.monotonic() + seconds
        while not self.made and (left_seconds := deadline - time.monotonic()) > 0:
            time.sleep(min(left_seconds, _POLL_SECONDS))
        return self.made
