"""Vision towers: one module for each family."""
