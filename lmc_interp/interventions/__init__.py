"""The interventions: patches, lesions, weight deltas and functions of your own."""
