"""Which stored outcomes are kept: the table of them, and the one function that decides."""
