"""What each deploy changed."""
