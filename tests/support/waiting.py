import time


def wait_until(predicate, what, timeout=30):
    """Poll until the predicate gives a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s of waiting for {what}"
        time.sleep(0.03)
    return value
