# Overlay: for the ablation, no hierarchical map and no centre loss.
mechanisms: {hlm: null, centre: null}
