"""Images and table rows to tensors. Training and serving share this code."""
