"""The abstract interpreter: one op, one path, and all the paths and steps of a program."""
