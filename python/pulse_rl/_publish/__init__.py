"""The trainer's side of a stream."""
