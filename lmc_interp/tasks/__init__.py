"""What queries and answers mean: a knowledge graph, or text. The engine sees only tokens."""
