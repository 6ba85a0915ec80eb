"""Shortens a wait that has nothing to do with histostore.

As a worker exits, RQ 3.1 unsubscribes before it stops its command thread. If that thread wakes in
between, redis-py 8 waits out its whole 60-second poll. On a busy machine it usually does.
"""

from redis.client import PubSub

_run_in_thread = PubSub.run_in_thread
PubSub.run_in_thread = lambda self, **options: _run_in_thread(self, **options | {"sleep_time": 0.1})
