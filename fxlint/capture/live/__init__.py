"""Recording the steps of a program that runs for real, and that must not notice."""
