"""What a process has only one of, and each item needs for itself: environment, working directory, current context."""
