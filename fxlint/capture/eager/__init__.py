"""Capture by calling the program on its example, once for each path."""
