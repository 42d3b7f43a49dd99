"""The HTML report: one page, without scripts or requests."""
