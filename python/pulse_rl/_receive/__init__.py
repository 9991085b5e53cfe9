"""The inference worker's side of a stream."""
