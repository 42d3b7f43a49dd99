"""Passive capture: recording the steps of a program that runs for real, without changing its results."""
