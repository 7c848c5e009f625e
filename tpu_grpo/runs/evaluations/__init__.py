"""What evaluations found: intervals, verdicts, the best step, and where they are stored. No JAX."""
