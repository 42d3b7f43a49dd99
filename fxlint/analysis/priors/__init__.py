"""What is likely of inputs, parameters and learned layers."""
