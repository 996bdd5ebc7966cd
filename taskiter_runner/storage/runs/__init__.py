"""What an incremental task knows of its other Dag runs."""
