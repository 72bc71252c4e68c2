"""What sets each cluster apart, and which rows show it: the passes, their sketches, and the scores."""
