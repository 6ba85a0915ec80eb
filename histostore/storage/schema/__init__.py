"""What is stored, and under which keys. Importing these modules declares every table."""

from histostore.storage.schema import fleet_tables, job_tables, lines, live, tenants

__all__ = ["fleet_tables", "job_tables", "lines", "live", "tenants"]
