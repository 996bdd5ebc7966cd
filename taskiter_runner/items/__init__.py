"""Building the indexed task: an operator, a task instance and a context of its own for one item."""
