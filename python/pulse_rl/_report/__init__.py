"""`pulse-rl report`: inputs become sections of plain blocks, and those one HTML page."""
