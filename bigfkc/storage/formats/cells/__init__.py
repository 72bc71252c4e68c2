"""AnnData and its sparse matrices."""
