"""From an op that a model flags to a warning or a note, and where its bad value goes."""
