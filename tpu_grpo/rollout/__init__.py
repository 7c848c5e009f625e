"""Sampling: the JAX and vLLM engines behind one interface, grammars, and the weight sync to vLLM."""
