"""A run's settings: their schema, and reading them from YAML and the command line. No JAX."""
