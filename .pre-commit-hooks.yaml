- id: fxlint
  name: fxlint
  description: Check the project's modules and tensor functions for numerical hazards
  entry: fxlint check .
  # Checking a model runs it, so the hook needs the project's own environment and not a fresh one.
  language: system
  # A change in any file can reach any target.
  pass_filenames: false
  files: (\.py|(^|/)pyproject\.toml)$
