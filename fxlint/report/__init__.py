"""The result of a check, and its renderings. Nothing here imports torch."""
