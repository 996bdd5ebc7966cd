"""Reading the input: from literals and upstream tasks to a stream of items."""
