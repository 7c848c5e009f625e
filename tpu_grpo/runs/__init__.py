"""What a run stores and shows: its folder, checkpoints, metrics and report."""
