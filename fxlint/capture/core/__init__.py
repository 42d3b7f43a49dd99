"""The recorder, and the graph that it writes. Every way to capture a program uses them."""
