"""All that a run reads and checks before it needs a device."""
