"""Tilewire: a serving engine for vision-language models."""
