# Overlay: for the ablation, no fusion of the general map and no sparse loss on it.
mechanisms: {fusion: null, sparse: null}
