"""Sampling with vLLM, and all that we change in it. docs/vllm.md lists each patch with its reason."""
