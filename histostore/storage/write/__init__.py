"""How batches, statuses and marks get into Redis."""
