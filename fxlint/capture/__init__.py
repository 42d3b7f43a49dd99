"""From a program to an FX graph of ATen ops, forward and backward, without mutation."""
