"""Choosing the next trial, and deciding it."""
