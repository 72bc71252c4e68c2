"""Descriptions of clusters: the traits that set each one apart, and the rows that show them."""
