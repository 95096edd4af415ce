"""Where rows come from. A source knows its length and schema, and reads any range on demand."""
