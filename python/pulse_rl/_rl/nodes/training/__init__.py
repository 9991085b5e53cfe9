"""The trainer role. `trainer.py` has its main loop."""
