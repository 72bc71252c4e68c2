"""Cores in which each cluster weighs the features."""
