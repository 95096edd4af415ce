"""Make a job's calls as Hugging Face `datasets` would: what its formatter gives, and what its writer stores.

That writer takes a column's type from its first batch of rows, and casts the others to it. Workers cannot wait for
that batch, so each encodes its steps as if they came first, and notes the feature. If all agree, the shards are
what `datasets` would have written. If not, the values are kept whole, and `dropin/columns.py` puts them through
its writer.
"""
