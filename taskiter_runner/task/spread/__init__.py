"""Running a spread task: each share iterates a stretch of the input, and the collector joins their results."""
