"""The `fl-lightning` command."""
