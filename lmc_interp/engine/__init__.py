"""Interventions as values, and the only code that attaches them to a model."""
