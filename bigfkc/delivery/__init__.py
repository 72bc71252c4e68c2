"""Turning a finished result into what people deliver: files, samples, comparisons, maps and answers."""
