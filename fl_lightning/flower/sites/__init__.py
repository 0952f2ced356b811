"""Real sites: `fl-lightning serve` and `fl-lightning join`."""
