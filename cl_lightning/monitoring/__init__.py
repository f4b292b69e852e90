"""Metrics, the TensorBoard dashboard and the console."""
