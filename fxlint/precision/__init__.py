"""`fxlint precision`: which layers of a checkpoint can run in a narrow dtype, and a plan for the rest."""
