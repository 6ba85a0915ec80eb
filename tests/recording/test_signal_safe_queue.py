import threading

import pytest

from histostore.process.signal_safe_queue import SignalSafeQueue


@pytest.mark.parametrize("timeout_seconds", [-1, 0, 0.000002])
def test_the_reader_wakes_however_short_its_timeout(timeout_seconds):
    def wait_often():
        for _ in range(5000):
            SignalSafeQueue().take(timeout_seconds)

    reader = threading.Thread(target=wait_often, daemon=True)
    reader.start()
    reader.join(120)
    assert not reader.is_alive()


def test_the_reader_gets_all_that_was_put_in_order():
    items = SignalSafeQueue()
    items.put(1)
    items.put(2)
    assert (items.take(float("inf")), items.take(0)) == ([1, 2], [])
    threading.Timer(0.01, items.put, [3]).start()
    assert items.take(float("inf")) == [3]
