"""Models: reading a checkpoint, the one decoder that sampling and training share, attention, LoRA and sharding."""
