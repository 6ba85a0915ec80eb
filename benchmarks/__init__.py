"""Measurements of histostore beside its baselines. Run them with scripts/benchmark."""
