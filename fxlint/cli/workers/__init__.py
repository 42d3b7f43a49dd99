"""Runs the user's code in other processes, so that whatever it does costs one target and no more."""
