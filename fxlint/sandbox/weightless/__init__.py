"""Tensors that take no memory, and ops that take no time: how a model of any size is checked."""
