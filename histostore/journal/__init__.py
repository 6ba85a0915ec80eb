"""Runs on their way to Redis, and the files that outlive their process."""
