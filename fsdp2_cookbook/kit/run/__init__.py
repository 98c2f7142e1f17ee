"""A run that survives: its folder, checkpoints, metrics and export. Any model."""
