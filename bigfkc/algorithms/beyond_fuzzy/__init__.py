"""Possibilistic, intuitionistic, type-2, support vector and additive cores."""
