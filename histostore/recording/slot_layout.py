"""The layout of a slot file: mapped 32-bit cells, then a JSON line for each job name."""

VERSION = 1
CELL_BYTES = 4
CELL_COUNT = 2048
MAPPED_BYTES = CELL_COUNT * CELL_BYTES

PID = 0
PARENT_PID = 1
GRANDPARENT_PID = 2
CLOSED = 3
REASON = 4  # a position in EXIT_REASONS, counted from 1
MEMORY_KIB = 5
TAG = 6  # set by a worker that is its own reporter, so that its replacement can find it
KEEP_UNTIL = 7  # epoch seconds
SPARE_LANE = 15  # written when all lanes are taken, and never read
FIRST_LANE = 16  # each lane holds the number of a running job's name, or 0
