"""Which architectures of the installed transformers `--explain` works on."""
