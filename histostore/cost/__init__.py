"""What one job costs: its CPU time, the worker's peak memory, and the heap that it leaves."""

from histostore.cost.meter import Measurement, Meter, measurable

__all__ = ["Measurement", "Meter", "measurable"]
