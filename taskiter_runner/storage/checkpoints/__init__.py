"""The ledger's copy in the task state store, from which the next try resumes."""
