"""From `model.py:Model` and descriptions of its inputs to a `Program`."""
