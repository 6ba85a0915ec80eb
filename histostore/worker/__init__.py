"""What runs inside a worker: one runtime for each process, with its buffer and sender."""
