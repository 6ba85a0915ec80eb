"""Queries over the stored rows. Only `histostore.Metrics` is public."""
