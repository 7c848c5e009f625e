"""Sampling: the JAX and vLLM engines behind one interface, and grammars."""
