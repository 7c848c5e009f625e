"""Sampling: requests, streams and grammars, over the two engines and their adapter for Tunix."""
