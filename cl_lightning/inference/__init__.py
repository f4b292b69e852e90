"""A finished model: prediction and exports."""
