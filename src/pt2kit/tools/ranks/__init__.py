"""The programs of ranks: where their shards lie, and whether they are of one model."""
