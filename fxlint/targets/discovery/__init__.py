"""Finds a project's module classes and tensor functions in its source. Nothing here imports or runs it."""
