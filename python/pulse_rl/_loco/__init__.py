"""The parts of `pulse_rl.LoCo`. All but `settings` import PyTorch."""
