"""Staying on after the first answer: records, canaries, drift and the schedule."""
