"""Loading and saving models, and the ones that ship with the package."""
