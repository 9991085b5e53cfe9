"""Finds the checkpoint that a module, a state dict or an iterator stands for."""
