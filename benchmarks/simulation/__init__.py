"""A seeded, untidy but healthy week of jobs, and a way to play it into Redis."""
