"""Structured outputs, through llguidance."""
