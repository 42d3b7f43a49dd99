"""Special values: where they start, and how they pass through an op."""
