"""The guard: checks in the compiled graphs, and what is done when one fails."""
