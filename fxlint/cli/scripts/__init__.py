"""`fxlint run`: a training script in a process of its own."""
