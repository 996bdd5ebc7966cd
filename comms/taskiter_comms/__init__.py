"""The channel between a task and its supervisor, safe for any number of callers."""
