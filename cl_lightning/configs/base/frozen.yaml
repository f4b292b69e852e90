# A head on a frozen encoder, in place of the method before it.
model: {class_path: cl_lightning.frozen.FrozenModule}
replaces:  # the module that it may follow, and the settings that it keeps of that
  cl_lightning.clip.ClipModule: [encoder, prompt, logit_scale]
mechanisms: null
