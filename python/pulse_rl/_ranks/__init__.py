"""Divides the work of publishing among the ranks of a trainer."""
