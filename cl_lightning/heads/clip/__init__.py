"""The baselines that train small maps on CLIP's cached outputs (docs/baselines.md)."""
