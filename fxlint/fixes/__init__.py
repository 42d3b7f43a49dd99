"""Trying proposed repairs, so that only those that work are offered."""
