# Benign or malignant, by the nearest class mean on the first two principal components.
input: ../data/breast_cancer
features: ["mean_*", "*_error", "worst_*"]
model:
  pca: 2
classify:
  label: diagnosis
  method: minimum_distance
output:
  path: ../out/cancer_minimum_distance
  extra: [components]
