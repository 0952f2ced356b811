"""Many runs from one file: planning them, checking them, and running them side by side."""
