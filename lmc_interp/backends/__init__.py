"""What the engine needs of a model: its sites, its stages, and somewhere to attach."""
