"""Each operation of the models, as a plain reference and in tuned forms."""
