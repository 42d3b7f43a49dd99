"""Capture from `torch.compile`: one run of a compiled function becomes one recording."""
