"""How the rows reach the core: one strategy a file, and what several of them share."""
