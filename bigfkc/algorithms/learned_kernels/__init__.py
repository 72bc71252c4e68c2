"""Relational cores, and those in which each cluster learns its own kernel."""
