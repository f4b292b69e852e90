# Overlay: for the ablation, no centre loss.
mechanisms: {centre: null}
