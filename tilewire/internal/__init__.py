"""What the tiers say to one another. Not a public API."""
