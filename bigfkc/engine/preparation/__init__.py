"""From a source's rows to the points that a core sees: a stored chain of fitted steps, one a file."""
