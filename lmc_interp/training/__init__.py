"""A thin trainer: recipes, packed batches, optimizers and the loop."""
