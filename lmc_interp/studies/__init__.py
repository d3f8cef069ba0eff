"""The paper's tables and figures, composed from the primitives."""
