"""The bugs that could be looked at while `--explain` was developed."""
