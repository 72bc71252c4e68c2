"""Where objects are kept: folders and buckets, and their locks."""
