"""Editing facts, and measuring what follows from an edit."""
