"""The one transformer class, its parts and its configs."""
