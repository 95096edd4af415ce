"""Send the `map` and `filter` calls of Hugging Face `datasets` to a pool, with that library's results."""
