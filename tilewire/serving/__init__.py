"""The plumbing that every tier serves with."""
