"""Parse time: from `.iterate()` to a node of the Dag."""
