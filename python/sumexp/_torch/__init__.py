"""The layer that takes a call whenever PyTorch must see it. The binding enters it at `routing`."""
