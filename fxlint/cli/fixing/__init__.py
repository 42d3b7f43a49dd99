"""`--fix`, `--unsafe-fixes` and `--diff`."""
