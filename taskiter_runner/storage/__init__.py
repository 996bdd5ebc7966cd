"""What is stored of the items: the ledger on the worker, checkpoints for the next try, and results."""
