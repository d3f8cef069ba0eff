"""What the engine needs of a model: ours, a TransformerBridge, or a looped one through nnsight."""
