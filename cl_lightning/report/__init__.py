"""Sets finished runs side by side. It reads their results and settings alone, and imports no PyTorch."""
