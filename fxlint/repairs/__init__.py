"""Proposed repairs: edits to the source, chosen by the cause of a finding. `fixes` tries them."""
