"""`bigfkc describe`: finding what to read, running the passes, and saying what each cluster is."""
