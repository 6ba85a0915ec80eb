import mmap

from histostore.journal import layout
from histostore.journal.journal import Journal
from histostore.journal.processes import resident_bytes
from histostore.process.runtime import runtime


def test_a_flush_does_not_overwrite_the_peak_that_ends_a_worker(configure):
    configure()
    journal = Journal(runtime().journal.identity)
    with mmap.mmap(-1, 100_000_000) as spike:  # malloc might reuse pages that are resident
        for offset in range(0, len(spike), mmap.PAGESIZE):
            spike[offset] = 1
    journal.write_last_peak(None, None)
    journal.note_memory()
    assert journal.file.cells[layout.MEMORY_BYTES] > resident_bytes() + 90_000_000
