"""Refinement: carrying a condition back to earlier values, and forward again."""
