"""What is wrong now, and what each deploy changed."""
