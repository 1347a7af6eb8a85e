# Benign or malignant, by a Gaussian per class on the first two principal components.
input: ../data/breast_cancer
features: ["mean_*", "*_error", "worst_*"]
model:
  estimator: sample
  pca: 2
classify:
  label: diagnosis
  method: maximum_likelihood
  priors: equal
output:
  path: ../out/cancer_maximum_likelihood
  extra: [components]
