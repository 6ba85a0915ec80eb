import time

from tests.support.waiting import wait_until
from webui.memo import Memo


def test_a_dear_answer_is_reused_and_a_cheap_one_is_soon_fresh():
    def dear():
        until = time.thread_time() + 0.3
        while time.thread_time() < until:
            pass
        return "first"

    memo = Memo()
    assert memo.get("dear", dear) == memo.get("cheap", lambda: "first") == "first"
    wait_until(lambda: memo.get("cheap", lambda: "second") == "second", "a fresh answer")
    assert memo.get("dear", lambda: "second") == "first"
