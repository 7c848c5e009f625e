"""Attention over a prefix tree, with a kernel for the TPU and one in plain XLA."""
