"""The ``histostore`` command. Nothing is imported here, so the demo's workers stay small."""
