"""Whether new rows differ from the fitted ones: the two samples, their comparison, and any new groups."""
