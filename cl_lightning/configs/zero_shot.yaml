# Overlay: CLIP as it is. Only the residual is left, so the one epoch a task changes nothing.
model: {alphas: [1, 0, 0], epochs: 1, extra_epochs: 0}
mechanisms: {replay: null, prior: null, fusion: null, hlm: null, sparse: null, centre: null}
