"""What `pytest --fxlint` does."""
