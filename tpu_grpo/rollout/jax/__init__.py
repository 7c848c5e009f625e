"""Sampling with our own jitted KV-cache decoder, on the actor's weights."""
