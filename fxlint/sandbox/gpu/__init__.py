"""Running code that was written for a GPU on a machine that has none."""
