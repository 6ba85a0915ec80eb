"""A job that makes its worker note, for each later heap reading, whether a time limit ran."""

import signal
import traceback

from histostore.cost.heap import Heap

_read = Heap.bytes_in_use


def note_readings(path):
    def read_and_note(heap):
        in_rq_job = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        in_celery_task = any(frame.name == "trace_task" for frame in traceback.extract_stack())
        with open(path, "a") as file:
            print("inside" if in_rq_job or in_celery_task else "outside", file=file)
        return _read(heap)

    Heap.bytes_in_use = read_and_note
