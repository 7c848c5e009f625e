"""Finding and calling reward functions, and the built-in ones."""
