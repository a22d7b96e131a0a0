"""What the formats share: their base classes, numbered files, and joining shards."""
