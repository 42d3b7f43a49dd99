"""Relations between values, which bound a result more tightly than its arguments' ranges can."""
