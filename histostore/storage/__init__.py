"""The only code that knows key names and bytes."""
