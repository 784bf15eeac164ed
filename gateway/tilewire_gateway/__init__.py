"""The gateway: front doors, prompts, checks and routing."""
