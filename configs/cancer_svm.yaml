# Benign or malignant, by a linear SVM on the first two principal components.
input: ../data/breast_cancer
features: ["mean_*", "*_error", "worst_*"]
model:
  estimator: sample
  pca: 2
classify:
  label: diagnosis
  method: svm
  priors: proportional
  svm: {kernel: linear, c: 1.0, standardize: false}
output:
  path: ../out/cancer_svm
  extra: [components]
