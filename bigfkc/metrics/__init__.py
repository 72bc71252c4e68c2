"""Statistics of labelled rows, validity indices, and comparisons of partitions and of shares."""
