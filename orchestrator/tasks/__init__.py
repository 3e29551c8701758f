"""Task readers and the built-in tasks."""
