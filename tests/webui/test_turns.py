import threading
import time
from concurrent.futures import ThreadPoolExecutor

import flask

from webui.context import Site


def test_visitors_who_arrive_together_share_one_computation(metrics):
    site, computed, together = Site(metrics), [], threading.Barrier(4)

    def compute():
        computed.append(started := time.thread_time())
        while time.thread_time() < started + 0.2:  # dear enough to be kept for six seconds
            pass
        return started

    def visit(_):
        with flask.Flask("host").app_context():
            site.begin_request()
            together.wait()
            return site.cached("key", compute)

    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(visit, range(4))] == computed * 4
