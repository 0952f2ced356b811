"""The client half of each method. Private to fl-lightning."""
