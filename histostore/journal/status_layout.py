"""The layout of a status file: mapped cells, details and a snapshot; then a line for each name.

The file's name, its cells and its lines are also read by the reporters of earlier releases.
"""

import struct

FILE_KIND = "slot-"
CELL_BYTES = 4
CELL_COUNT = 2048
CELLS_END = CELL_COUNT * CELL_BYTES

PID = 0
PARENT_PID = 1
GRANDPARENT_PID = 2
CLOSED = 3
REASON = 4  # a position in EXIT_REASONS, counted from 1
MEMORY_KIB = 5
# Cell 6 is the first release's, and stays 0.
KEEP_UNTIL = 7  # epoch seconds
START_KIB = 8  # resident when the file was made
LEAKER = 9  # the number of the name that has kept most on the heap
LEAK_KIB = 10
LAST_JOB = 11  # the number of the name that started last
LAST_RISE_KIB = 12  # how far that job raised the peak; written with the reason "memory"
WORKER_ID = 13  # and the next cell: the process_id of the worker that this process is part of
SPARE_ENTRY = 15  # written when all entries are taken, and never read
FIRST_ENTRY = 16  # each entry holds the number of a running job's name, or 0
IGNORED = 1 << 31  # added to that number for a job that is not recorded

# For the first entries: the name's number again, the start by the monotonic clock, and the job id.
DETAIL = struct.Struct("=Id128p")
DETAIL_COUNT = 128

# A length, then that much JSON: what the process's sender last told the rest of its worker.
SNAPSHOT = CELLS_END + DETAIL_COUNT * DETAIL.size
SNAPSHOT_LENGTH = struct.Struct("=I")
SNAPSHOT_BYTES = 32_764
MAPPED_BYTES = SNAPSHOT + SNAPSHOT_LENGTH.size + SNAPSHOT_BYTES
