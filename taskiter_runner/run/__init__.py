"""Running indexed tasks, so many at a time, until they are done or the run is stopped."""
