"""Which weighted points the core sees, and when; and the label pass."""
