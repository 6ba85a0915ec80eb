"""Watches a supervisor's workers from outside: their memory, their CPU and their deaths."""

from histostore.fleet.reporter import Reporter

__all__ = ["Reporter"]
