"""What is stored, and under which keys."""
