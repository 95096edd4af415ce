"""What finishing a corpus computes: the functions that its jobs run, and what the caller makes of their keys."""
