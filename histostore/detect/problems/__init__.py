"""What is wrong right now, worked out from what is stored."""
