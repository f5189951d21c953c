"""File access, readers and stored schemas."""
