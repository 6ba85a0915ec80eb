"""A time limit's signal may raise as a lock is taken, and must not leave it held."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from histostore.journal.locking import locked


class InterruptedLock:
    def __init__(self, is_taken):
        self.own, self._is_taken = threading.RLock(), is_taken
        self.release = self.own.release

    def acquire(self):
        if self._is_taken:
            self.own.acquire()
        raise TimeoutError

    __enter__ = acquire

    def __exit__(self, *_):
        self.release()


@pytest.mark.parametrize("is_taken", [True, False], ids=["just after", "during the wait"])
def test_an_interrupted_call_raises_the_jobs_error_and_leaves_the_lock_free(is_taken):
    class Owner:
        _lock = InterruptedLock(is_taken)

        @locked
        def write(self):
            pytest.fail("it ran after the interruption")

    with pytest.raises(TimeoutError):
        Owner().write()

    with ThreadPoolExecutor() as another:
        assert another.submit(Owner._lock.own.acquire, blocking=False).result()
