"""Recording outcomes: in a local ledger at once, and in checkpoints soon after."""
