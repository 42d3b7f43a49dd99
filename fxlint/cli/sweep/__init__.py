"""Checking all that a directory, a package or a file defines."""
