"""Every place where the package touches the Task SDK, and the machinery that applies the patches."""
