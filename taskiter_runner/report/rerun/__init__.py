"""Running chosen items again, through REST: `plan` says what would run, and `asking` brings it about."""
