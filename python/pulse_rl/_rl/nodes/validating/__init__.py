"""The validator role. `validator.py` has its main loop."""
