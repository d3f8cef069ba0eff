"""Any model as data: its layers, hook points and matrices, checked against the model itself."""
