# Benign or malignant, by the nearest class mean on the first two principal components.
input: ../data/breast_cancer
features: ["mean_*", "*_error", "worst_*"]
model:
  estimator: sample
  pca: 2
classify:
  label: diagnosis
  method: minimum_distance
  priors: equal
output:
  path: ../out/cancer_minimum_distance
  extra: [components]
