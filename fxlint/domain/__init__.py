"""What can be known about a tensor. Nothing here knows a graph, or imports torch."""
