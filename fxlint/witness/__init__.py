"""`--confirm`: searching for an input on which a finding really happens."""

from fxlint.witness.edges import edge_inputs

__all__ = ["edge_inputs"]
