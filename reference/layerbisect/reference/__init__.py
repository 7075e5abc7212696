"""The `reference` program: runs a model as transformers defines it, and dumps it. None of its modules is public."""
