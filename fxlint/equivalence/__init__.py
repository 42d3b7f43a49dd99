"""Whether two programs are the same function, and how far rounding takes them apart."""
