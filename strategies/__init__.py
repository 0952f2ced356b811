"""The server half of each method. Private to fl-lightning."""
