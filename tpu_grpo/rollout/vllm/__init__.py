"""Sampling with vLLM, and all that we change in it. docs/tunix.md lists each patch with its reason."""
