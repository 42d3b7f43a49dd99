"""What each ATen op does to a range: one file for each family, all in one table."""
