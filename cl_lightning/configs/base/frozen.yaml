# A head on a frozen encoder, in place of the method before it.
model: {class_path: cl_lightning.frozen.FrozenModule}
keep: [encoder, prompt, logit_scale]
mechanisms: null
