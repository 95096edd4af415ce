"""Results on disk: shards, the journal of a job in progress, the manifest. See docs/format.md."""
