"""What can be tried: knobs, engines, and facts of models and hardware."""
