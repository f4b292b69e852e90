"""The operations of Vision Mamba and Inf-SSM."""
