# Overlay: HDSD with every constant as the paper prints it, and nothing added.
model: {alphas: [1, 0.5, 0.5], random_start: true, lr: 0.001, hierarchical_lr: 0.01, milestones: [4, 10]}
mechanisms:
  replay: {samples: 2000}
  prior: null
  fusion: {quantile: 0.9}
  hlm: {base: 10, classes_per_rank: null}
  sparse: {weight: 0.01, beta: 0.0005}
  centre: {weight: 0.1, xi: 0.2}
