"""CSV and JSON, as people really save them, converted once into Arrow in the cache."""
