"""Declared schedules, set against the runs that they caused."""
