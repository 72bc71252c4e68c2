"""The cores: in-memory clusterers, one to a file, over one shared loop."""
