# Overlay: for the ablation, no sparse loss.
mechanisms: {sparse: null}
