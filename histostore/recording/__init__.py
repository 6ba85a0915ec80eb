"""The calls that record a run."""
